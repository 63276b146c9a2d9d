"""One module a command. Each has `add_to(commands)`, and imports no torch until it runs."""
