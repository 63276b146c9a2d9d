"""Changes to how a step is computed that leave its result as it is."""
