"""The node service serves a node's metrics, and sweeps up after reservations."""
