"""GRPO: each step trains on completions that the model has just sampled, weighed by rewards."""
