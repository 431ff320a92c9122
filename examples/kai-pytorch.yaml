# 4000 MiB of a GPU. The log shows about that much free, and then out-of-memory at the limit.
apiVersion: v1
kind: Pod
metadata:
  name: pytorch
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    gpu-memory: "4000"
    mps: "true"
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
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
