"""A virtual-GPU device plugin: the kubelet is where shares come from."""
