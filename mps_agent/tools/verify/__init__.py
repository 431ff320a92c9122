"""`mps-agent verify` shows on a real GPU that limits hold, in a temporary group."""
