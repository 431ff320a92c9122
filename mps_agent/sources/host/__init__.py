"""Supervising the GPUs of a plain host."""
