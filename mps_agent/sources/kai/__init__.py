"""This source serves KAI Scheduler, from one reservation pod for each shared GPU."""
