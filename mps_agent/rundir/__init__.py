"""A group on disk: its paths, its lock, and the files that it publishes."""
