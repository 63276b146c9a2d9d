"""A worker's identity, its host all-gather with the others, and its connection to the caller."""
