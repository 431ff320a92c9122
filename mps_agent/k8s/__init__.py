"""This package talks to the API server and the kubelet, for every Kubernetes source."""
