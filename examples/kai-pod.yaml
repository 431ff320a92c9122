# 4000 MiB of a GPU under KAI, in the queue of kai-queue.yaml. The pod prints its limits and its GPU.
apiVersion: v1
kind: Pod
metadata:
  name: first-share
  labels:
    kai.scheduler/queue: mps-examples
  annotations:
    gpu-memory: "4000"
    mps: "true"
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}] # GPU nodes often have this taint
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: ubuntu:24.04
      command:
        - sh
        - -c
        - |
          env | grep -E '^(CUDA_MPS|GPU_SHARE)_' | sort
          export PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64  # for GKE
          nvidia-smi -L || echo "No GPU has arrived. Check the platform's values and runtime class."
          sleep 3600
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
