"""Which core holds which shard of a tensor. Arithmetic only: it needs no device."""
