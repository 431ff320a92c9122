"""Everything that talks to Kubernetes, or knows KAI Scheduler's conventions."""
