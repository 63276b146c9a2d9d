"""From a model and a batch to a loss and metrics."""
