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
    if name == "all_to_all":
        return _all_to_all()

    reason = _why_not_deepep(experts, hidden, dtype)
    if reason is None:
        if name == "auto":
            logger.info("Ranks exchange tokens through DeepEP")
        return _deepep(hidden)

    if name == "deepep":
        raise ValueError(f"{reason}: choose the all_to_all exchange")
    level = logging.WARNING if on_gpu() else logging.INFO
    logger.log(level, "Ranks exchange tokens through all_to_all, since %s", reason)
    return _all_to_all()


def _why_not_deepep(experts: int, hidden: int, dtype: str) -> str | None:
    if not on_gpu():
        return "DeepEP needs GPUs"

    world = group.world()
    if world.lacks_nvlink:
        return "DeepEP needs NVLink between every two GPUs of a host, and these lack it"
    return deepep.unsupported_reason(world.hosts, experts, hidden, dtype)


@functools.cache
def _all_to_all() -> Exchange:
    world = group.world()
    if world.shares_a_card:
        logger.warning("NCCL refuses ranks that share a GPU, so all_to_all goes through the host, uncaptured")

    use_nccl = on_gpu() and not world.shares_a_card
    return AllToAll(world.nccl if use_nccl else world.gloo, torch_device())


@functools.cache
def _deepep(hidden: int) -> Exchange:
    world = group.world()
    across_nodes = len(set(world.hosts)) > 1
    if across_nodes:
        logger.warning("Across nodes DeepEP cannot be captured: every MoE layer runs Python and waits for the device")
    return deepep.DeepEP(world.gloo, torch_device(), hidden, across_nodes)
