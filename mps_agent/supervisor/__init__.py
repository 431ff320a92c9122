"""The one supervisor behind `run` and `reserve`: pure decisions, and a thin loop."""
