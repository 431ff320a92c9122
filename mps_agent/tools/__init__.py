"""These commands look at groups, or use them, from outside their agent."""
