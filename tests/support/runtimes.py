"""The back ends that tests can run here. PyTorch/XLA and TorchTPU never share an environment."""

from importlib.util import find_spec

# TorchTPU has one core on the CPU, and each of PyTorch's is a process.
CORES = {"torch_xla": 8, "torch_tpu": 1, "torch": 2}


def installed_backends():
    return [name for name in CORES if find_spec(name)]
