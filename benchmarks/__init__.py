"""xlatrain against its peers on the CPU XLA device: `python -m benchmarks`."""

import os

# Or importing torch would load TorchTPU for a chip, before a peer can load it for the CPU.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
