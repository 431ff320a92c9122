# Two servers with 6 GiB of a GPU each, under DRA. Each replica gets a claim of its own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vllm
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mps-agent.io
            capacity:
              # Without `threads`, they follow the memory: 6Gi of an H100 would get 7%.
              requests: {memory: 6Gi, threads: "40"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      runtimeClassName: nvidia # remove this on GKE and Bottlerocket, which have no such class
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: vllm}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}] # GPU nodes often have this taint
      containers:
        - name: main
          image: vllm/vllm-openai
          # vLLM counts from the whole GPU, and this variable is the share's part of that.
          command:
            - sh
            - -c
            - exec vllm serve Qwen/Qwen2.5-0.5B-Instruct --gpu-memory-utilization $GPU_SHARE_FRACTION
          ports:
            - containerPort: 8000
          resources:
            claims: [{name: gpu}]
