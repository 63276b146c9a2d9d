"""The step traced with `make_fx`, and run by TorchTPU or by PyTorch's own CPU."""
