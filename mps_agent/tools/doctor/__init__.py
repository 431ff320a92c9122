"""`mps-agent doctor` only looks: it sends a daemon no command, and changes nothing."""
