"""The source for KAI Scheduler: one reservation pod for each shared GPU."""
