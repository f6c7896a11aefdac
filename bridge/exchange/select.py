"""Picks the exchange for a mesh."""

import functools
import logging

from jax.sharding import Mesh

from bridge.exchange import deepep, group
from bridge.exchange.all_to_all import AllToAll
from bridge.exchange.base import Exchange, Identity
from bridge.interop.device import on_gpu, torch_device

logger = logging.getLogger(__name__)


def choose_exchange(name: str, mesh: Mesh | None, experts: int, hidden: int, dtype: str) -> Exchange:
    """The exchange for ranks that hold `experts` experts each. Every rank must ask for a new one at the same point."""
    if name not in ("auto", "deepep", "all_to_all"):
        raise ValueError(f"unknown exchange {name!r}: choose auto, deepep or all_to_all")
    if mesh is None or mesh.size == 1:
        return Identity()
    return _exchange(name, experts, hidden, dtype)


@functools.cache
def _exchange(name: str, experts: int, hidden: int, dtype: str) -> Exchange:
    unsupported_reason = (
        deepep.unsupported_reason(group.world().hosts, experts, hidden, dtype) if on_gpu() else "DeepEP needs GPUs"
    )
    if name == "deepep" and unsupported_reason:
        raise ValueError(f"{unsupported_reason}: choose the all_to_all exchange")
    if name == "auto":
        level = logging.WARNING if unsupported_reason and on_gpu() else logging.INFO
        logger.log(
            level,
            "Ranks exchange tokens through %s",
            f"all_to_all, since {unsupported_reason}" if unsupported_reason else "DeepEP",
        )
    return _all_to_all() if unsupported_reason or name == "all_to_all" else _deepep(hidden)


@functools.cache
def _all_to_all() -> Exchange:
    world = group.world()
    if world.shares_a_card:
        logger.warning("NCCL refuses ranks that share a GPU, so all_to_all goes through the host, uncaptured")
    return AllToAll(world.nccl if on_gpu() and not world.shares_a_card else world.gloo, torch_device())


@functools.cache
def _deepep(hidden: int) -> Exchange:
    world = group.world()
    if across_nodes := len(set(world.hosts)) > 1:
        logger.warning("Across nodes DeepEP cannot be captured: every MoE layer runs Python and waits for the device")
    return deepep.DeepEP(world.gloo, torch_device(), hidden, across_nodes)
