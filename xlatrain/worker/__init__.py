"""A worker's identity, its exchange with the others, and its line to the caller."""
