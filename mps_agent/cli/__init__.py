"""Each command has a module here that parses, calls and prints, and imports late."""
