# Add this to an install under KAI, to confine MPS to the nodes with the label pool=canary.
nodeSelector:
  pool: canary
