"""Talks to the API server and the kubelet, for every Kubernetes source."""

import os

# gRPC reads this as it is imported. Its log would bypass ours, and can block.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
