"""This package says once what makes a process an MPS client, for every runtime."""
