"""Generating with a run's model: for `eval.generate`, `eval.prompts` and `Trainer.generate`."""
