"""`mps-agent verify`: shows on a real GPU that limits hold, with a temporary group of its own."""
