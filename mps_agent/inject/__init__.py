"""What makes a process an MPS client, said once and rendered for each runtime."""
