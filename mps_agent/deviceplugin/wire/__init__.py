"""The parts of the kubelet's gRPC APIs that we use. `make protos` generates the `_pb2` files."""
