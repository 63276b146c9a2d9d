"""Metrics over the whole validation set, which no mean over batches can give."""
