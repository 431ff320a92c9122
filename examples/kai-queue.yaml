# A queue for the KAI examples. KAI's default queue has no quota, and so never runs a Deployment.
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: mps-examples-parent
spec:
  resources:
    gpu: {quota: 1, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata:
  name: mps-examples
spec:
  parentQueue: mps-examples-parent
  resources:
    gpu: {quota: 1, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
