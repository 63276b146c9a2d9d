"""Deciding by trial whether ragged batches can be padded to a few lengths."""
