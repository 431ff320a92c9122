# An exact share of one GPU under the default scheduler. It needs the chart's dra.enabled.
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
  name: trainer
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: quarter-gpu}
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -c, "import torch; print(torch.cuda.mem_get_info())"]
      resources:
        claims: [{name: gpu}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
