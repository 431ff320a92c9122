# Two servers with half of a GPU each.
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
        kai.scheduler/queue: default-queue
      annotations:
        gpu-fraction: "0.5"
        mps: "true"
    spec:
      schedulerName: kai-scheduler
      containers:
        - name: main
          image: vllm/vllm-openai
          # vLLM counts from the whole GPU, so tell it a little less than the share.
          args: [--model=Qwen/Qwen2.5-0.5B-Instruct, --gpu-memory-utilization=0.45]
          ports:
            - containerPort: 8000
