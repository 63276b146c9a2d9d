"""Data sets, sampling, feeding and transforms."""
