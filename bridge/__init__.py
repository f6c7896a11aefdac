"""PyTorch kernels as JAX operations: DLPack both ways, on XLA's stream, inside a custom call."""

from bridge.experts import Experts
from bridge.layer import moe
from bridge.primitive import torch_call

__all__ = ["Experts", "moe", "torch_call"]
