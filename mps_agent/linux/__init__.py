"""This package has what the agent needs from Linux and asyncio. It knows nothing of MPS."""
