"""Why training would fail on this machine. Nothing here needs torch_xla to import."""
