"""What a checkpoint holds, and whether a run may resume from it."""
