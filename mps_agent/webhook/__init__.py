"""The admission webhook: pure functions from pod to pod, behind a small HTTPS server."""
