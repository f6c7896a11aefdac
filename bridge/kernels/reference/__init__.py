"""The `torch` backend, in plain PyTorch."""
