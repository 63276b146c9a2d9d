"""What the runtimes' attention has in common: the lean form, masks, and a step's choice."""
