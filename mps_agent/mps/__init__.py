"""NVIDIA's MPS programs: how to start them, talk to them and read their log."""
