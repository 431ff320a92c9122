# Claims for a 15360 MiB GPU, each for a container that names the request `gpu`.

metadata: {name: first-available}
spec:
  devices:
    requests:
      - name: gpu
        firstAvailable:
          - {name: large, deviceClassName: mps-agent.io, capacity: {requests: {memory: 20000Mi}}}
          - {name: small, deviceClassName: mps-agent.io, capacity: {requests: {memory: 4000Mi}}}
---
metadata: {name: unused-request}
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: mps-agent.io, capacity: {requests: {memory: 1000Mi}}}}
      - {name: spare, exactly: {deviceClassName: mps-agent.io, capacity: {requests: {memory: 8000Mi}}}}
---
metadata: {name: no-unit}
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: mps-agent.io, capacity: {requests: {memory: "4000"}}}}
---
# This was written for NVIDIA's driver, and only the class was renamed.
metadata: {name: other-drivers-config}
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: mps-agent.io}}
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: GpuConfig
            sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 3Gi}}
