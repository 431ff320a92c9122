# Two servers with half of a GPU each.
# It needs KAI's global.gpuSharing=true, and the queue of kai-queue.yaml.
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
      labels:
        app: vllm
        kai.scheduler/queue: mps-examples
      annotations:
        gpu-fraction: "0.5"
        mps: "true"
    spec:
      schedulerName: kai-scheduler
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
