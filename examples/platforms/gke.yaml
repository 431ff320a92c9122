# GKE Standard, whose nodes have the driver and no NVIDIA runtime.
#
# The label below also turns off the DaemonSet that finishes GKE's own driver install. So create the
# node pool with gpu-driver-version=disabled, and apply Google's driver installer DaemonSet.
# GPU pools have the taint nvidia.com/gpu. The agent tolerates it, and each tenant must too.
devicePlugin: &platform
  deviceListStrategy: device-nodes
  driverDir: /home/kubernetes/bin/nvidia
  # Nothing else lets the agent open the GPUs there.
  privileged: true
  # Give the node pool this label. It also takes GKE's own device plugin off the nodes.
  nodeSelector: {gke-no-default-nvidia-gpu-device-plugin: "true"}
dra: *platform
