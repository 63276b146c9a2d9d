"""Replacements for operations that a runtime gets wrong. Its `op_fixes.py` says which it needs."""
