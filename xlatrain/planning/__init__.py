"""What a recipe would need, and how fast it would run, on a TPU that is not here."""
