"""This package has the values that all others share. Nothing here does I/O."""
