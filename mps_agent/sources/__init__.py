"""Each source turns its own world into what is desired of each GPU."""
