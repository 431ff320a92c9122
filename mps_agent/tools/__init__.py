"""The commands that look at groups, or use them, from outside their agent."""
