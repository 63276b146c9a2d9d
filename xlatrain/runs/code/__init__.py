"""Telling an edit that changes what a user's code computes from one that does not."""
