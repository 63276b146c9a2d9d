"""Streams that can be read in parts, so that each reader opens only its own files."""
