# Nodes whose runtime has CDI on, with a spec from `nvidia-ctk cdi generate`.
devicePlugin: &platform
  deviceListStrategy: cdi
  # Only for the agent, since a pod cannot ask for a CDI device by itself. Tenants need none.
  runtimeClassName: nvidia
dra: *platform
