"""The kubelet's gRPC messages. `make protos` generates the Python files."""
