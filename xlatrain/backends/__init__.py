"""The runtimes that can run a step, behind one interface."""
