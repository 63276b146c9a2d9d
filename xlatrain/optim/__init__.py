"""Optimizers and schedules, made fit to run inside a compiled step."""
