"""Downloading and unpacking."""
