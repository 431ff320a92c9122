"""Offers GPUs through Dynamic Resource Allocation, and takes its shares from claims."""
