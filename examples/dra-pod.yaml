# An exact share of one GPU under DRA. The pod prints its limits and its GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: quarter-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mps-agent.io
            capacity:
              requests: {memory: 4000Mi, threads: "25"}
---
apiVersion: v1
kind: Pod
metadata:
  name: first-share
spec:
  runtimeClassName: nvidia # remove this on GKE and Bottlerocket, which have no such class
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: quarter-gpu}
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
      resources:
        claims: [{name: gpu}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
