"""The forward pass of a large batch on Hopper's FP8 tensor cores. It reads the same weights as the other kernels."""
