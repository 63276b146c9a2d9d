"""What can be known about a TPU without opening it."""
