# Nodes of the GPU Operator 25.10 or later, with its default settings. Tenants need the runtime
# class too.
devicePlugin: &platform
  deviceListStrategy: runtime-cdi
  runtimeClassName: nvidia
  # Put this label on the nodes. It also takes the operator's own device plugin off them.
  nodeSelector: {nvidia.com/gpu.deploy.device-plugin: "false"}
  # From 26.7, true lets the operator remove the agent for a driver upgrade.
  yieldToDriverUpgrades: false
dra: *platform
