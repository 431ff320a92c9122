# Three tenths of a GPU, under the default scheduler. It passes Pod Security's `restricted` level.
apiVersion: v1
kind: Pod
metadata:
  name: three-tenths
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -c, "import torch; print('free MiB:', torch.cuda.mem_get_info()[0] >> 20)"]
      resources:
        limits: {mps-agent.io/vgpu: 3}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
