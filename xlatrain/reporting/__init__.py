"""Events from the cores, shown on the console and written to files."""
