"""Text files, and their tokens."""
