"""`xlatrain check`: a few steps on the device, each beside the same step in plain PyTorch."""
