"""The MoE layer as a JAX operation."""

from bridge.experts import router
from bridge.experts.autodiff import on_this_rank
from bridge.experts.layer import MoeBackend, check_experts
from bridge.experts.ordering import once_all_are_here
from bridge.experts.weights import Experts, dequantized, in_checkpoint_order, unpacked, with_adapters

__all__ = [
    "Experts",
    "MoeBackend",
    "check_experts",
    "dequantized",
    "in_checkpoint_order",
    "on_this_rank",
    "once_all_are_here",
    "router",
    "unpacked",
    "with_adapters",
]
