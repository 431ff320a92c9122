"""Wraps processes, files and cgroups. It knows nothing of MPS."""
