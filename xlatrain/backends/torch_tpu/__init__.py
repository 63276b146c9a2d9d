"""The TorchTPU back end, which compiles the graphs that `fx` traces."""
