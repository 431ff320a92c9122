# Nodes of the GPU Operator 25.10 or later, with its default settings. Tenants need the runtime
# class too.
#
# Set the operator's own devicePlugin.enabled=false. Do not turn its plugin off for single nodes with
# the label nvidia.com/gpu.deploy.device-plugin: its validator would then wait for ever there, and
# driver upgrades would fail.
devicePlugin: &platform
  deviceListStrategy: runtime-cdi
  runtimeClassName: nvidia
  # From 26.7, true makes the operator wait for the agent to leave before a driver upgrade.
  yieldToDriverUpgrades: false
dra: *platform
