"""Generating with a transformers model on the device. Start reading at `decoder.py`."""
