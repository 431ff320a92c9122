"""`mps-agent doctor`. It only looks: it sends a daemon no command, and changes nothing."""
