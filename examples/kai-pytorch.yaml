# 4000 MiB of a GPU. The log shows about that much free, and then out-of-memory at the limit.
# It needs KAI's global.gpuSharing=true, and the queue of kai-queue.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: pytorch
  labels:
    kai.scheduler/queue: mps-examples
  annotations:
    gpu-memory: "4000"
    mps: "true"
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  tolerations: [{key: nvidia.com/gpu, operator: Exists}] # GPU nodes often have this taint
  containers:
    - name: main
      image: pytorch/pytorch
      command:
        - python
        - -c
        - |
          import torch
          print("free MiB:", torch.cuda.mem_get_info()[0] >> 20)
          torch.empty(5000 << 20, dtype=torch.uint8, device="cuda")
