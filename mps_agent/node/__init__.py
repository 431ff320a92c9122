"""The node service of every mode, and its client."""
