# Nodes with NVIDIA's container toolkit. Tenants need the runtime class too.
devicePlugin: &platform
  deviceListStrategy: envvar
  # Remove this where NVIDIA's runtime is the default one.
  runtimeClassName: nvidia
dra: *platform
