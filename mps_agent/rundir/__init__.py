"""Keeps groups on disk: their locks, their files and their sockets."""
