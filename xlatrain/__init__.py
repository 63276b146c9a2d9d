"""Train PyTorch models on every core of a TPU."""
