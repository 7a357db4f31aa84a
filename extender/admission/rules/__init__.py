"""What the webhooks decide. It does no I/O."""
