"""Starts NVIDIA's MPS programs, talks to them and reads their log."""
