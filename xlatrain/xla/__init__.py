"""The only package that imports torch_xla."""
