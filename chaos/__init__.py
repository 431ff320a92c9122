"""A seeded fault campaign against NVIDIA's real daemon. See docs/testing.md."""
