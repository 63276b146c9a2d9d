"""The PyTorch/XLA back end, and the only importer of torch_xla."""
