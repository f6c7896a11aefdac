"""PyTorch kernels as JAX operations: DLPack both ways, on XLA's stream, inside a custom call."""

from bridge.experts.api import moe
from bridge.experts.weights import Experts
from bridge.interop.call import torch_call

__all__ = ["Experts", "moe", "torch_call"]
