"""The training step: gradients, the all-reduce and the update, and how they are compiled."""
