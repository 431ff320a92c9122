"""What any long-running process needs. It knows nothing of MPS."""
