"""The one supervisor behind every way in: pure decisions, and a thin loop."""
