"""The values that all others share. Nothing here does I/O."""
