"""This package finds, samples and sets GPUs through NVML."""
