"""Everything that exists because of KAI: reservations, the webhook and CSI."""
