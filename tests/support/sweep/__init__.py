"""PyTorch's own samples of operations and modules, run on a runtime and compared with PyTorch."""
