"""What the passes that learn from data share: reading it, statistics of tensors, and probes of sensitivity."""
