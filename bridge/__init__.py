"""PyTorch kernels as JAX operations: DLPack both ways, on XLA's stream, inside a custom call."""

from bridge.api import moe
from bridge.call import torch_call
from bridge.experts import Experts

__all__ = ["Experts", "moe", "torch_call"]
