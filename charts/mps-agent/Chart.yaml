apiVersion: v2
name: mps-agent
description: Enforced GPU memory and thread limits for pods that share a GPU, through NVIDIA MPS
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0" # matchConditions and ValidatingAdmissionPolicy
