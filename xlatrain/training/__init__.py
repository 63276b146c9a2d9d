"""The side of a run that every core executes."""
