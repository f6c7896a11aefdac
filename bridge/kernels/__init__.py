"""What computes the experts: `matmul_ogs` and Triton on a GPU, plain PyTorch anywhere."""

from bridge.kernels.select import resolve_backend

__all__ = ["resolve_backend"]
