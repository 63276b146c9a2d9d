"""One module a command. Each imports what it needs only in `run`, so `--help` answers at once."""
