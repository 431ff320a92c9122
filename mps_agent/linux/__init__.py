"""What the agent needs from Linux and asyncio, with no knowledge of MPS."""
