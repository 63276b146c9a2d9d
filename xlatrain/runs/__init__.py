"""What a run stores: its folder, checkpoints and weights."""
