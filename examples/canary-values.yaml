# helm install mps-agent charts/mps-agent -n mps-agent --create-namespace -f examples/canary-values.yaml
image:
  repository: registry.example.com/mps-agent
nodeSelector:
  pool: canary
tenants:
  sharedShm: true # for drivers before 580
