# Bottlerocket's NVIDIA variants. Turn their own device plugin off, with
# settings.kubelet-device-plugins.nvidia.enabled=false.
devicePlugin: &platform
  deviceListStrategy: volume-mounts
dra: *platform
