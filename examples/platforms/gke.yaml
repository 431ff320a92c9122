# GKE Standard, whose nodes have the driver and no NVIDIA runtime.
devicePlugin: &platform
  deviceListStrategy: device-nodes
  driverDir: /home/kubernetes/bin/nvidia
  # Nothing else lets the agent open the GPUs there.
  privileged: true
  # Give the node pool this label. It also takes GKE's own device plugin off the nodes.
  nodeSelector: {gke-no-default-nvidia-gpu-device-plugin: "true"}
  # GKE admits system-node-critical only in a namespace that has a ResourceQuota for it.
  # With such a quota, remove this line, so that the kubelet never evicts the agent.
  priorityClassName: ""
dra: *platform
