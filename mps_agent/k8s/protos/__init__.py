"""The messages of the kubelet's gRPC APIs. `make protos` generates the Python files."""
