"""The service on each GPU node: metrics, and sweeping up after reservations."""
