"""`patch_transformers`: a script's `transformers.Trainer` drives the cores.

The trainer keeps its own flow in the script's process: its data loader, schedule, callbacks and
checkpoints. Only its training steps and its prediction steps go to the cores.
"""
