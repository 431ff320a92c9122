# Runs `mps-agent verify` on one free GPU, on a node that offers nvidia.com/gpu as under KAI.
# Read the report with: kubectl -n mps-agent logs job/mps-agent-verify
apiVersion: batch/v1
kind: Job
metadata:
  name: mps-agent-verify
  namespace: mps-agent
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      hostPID: true # NVML names clients by their pids on the host
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: verify
          image: registry.example.com/mps-agent:0.4.0
          args: [verify]
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            # As the chart's agents run. Two questions need a mount, and stay unsettled here.
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SETUID, KILL, DAC_OVERRIDE]}
