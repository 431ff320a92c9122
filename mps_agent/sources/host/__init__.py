"""This source supervises the GPUs of a plain host."""
