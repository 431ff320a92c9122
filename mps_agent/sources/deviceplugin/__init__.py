"""Offers GPUs to the kubelet, and takes its shares from there."""
