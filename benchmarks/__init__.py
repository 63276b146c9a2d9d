"""xlatrain against its peers on the CPU XLA device: `python -m benchmarks`."""
