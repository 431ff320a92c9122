"""Supervises the GPUs of a plain host."""
