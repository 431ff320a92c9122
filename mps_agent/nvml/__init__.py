"""Finds, samples and sets GPUs through NVML."""
