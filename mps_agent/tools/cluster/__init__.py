"""These modules see and steer a cluster's groups from outside, through the API server."""
