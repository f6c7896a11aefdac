"""Picks the exchange for a mesh."""

import functools
import logging

from jax.sharding import Mesh

from bridge.exchange import deepep, group, meshes
from bridge.exchange.all_to_all import AllToAll
from bridge.exchange.base import Exchange, Identity
from bridge.exchange.channel import Channel
from bridge.interop.device import on_gpu, torch_device

logger = logging.getLogger(__name__)


def choose_exchange(name: str, mesh: Mesh | None, experts: int, hidden: int, dtype: str) -> Exchange:
    """The exchange for ranks that hold `experts` experts each. Every rank must ask for a new one at the same point."""
    if name not in ("auto", "deepep", "all_to_all"):
        raise ValueError(f"unknown exchange {name!r}: choose auto, deepep or all_to_all")
    ranks = meshes.group_size(mesh)
    return Identity() if ranks == 1 else _exchange(name, ranks, experts, hidden, dtype)


@functools.cache
def _exchange(name: str, ranks: int, experts: int, hidden: int, dtype: str) -> Exchange:
    if name == "all_to_all":
        return _all_to_all(ranks)

    reason = _why_not_deepep(ranks, experts, hidden, dtype)
    if reason is None and name == "auto" and any(group.world().are_before_hopper):
        reason = "DeepEP's usual build needs Hopper or newer"
    if reason is None:
        logger.info("Ranks exchange tokens through DeepEP")
        return _deepep(ranks, hidden)

    if name == "deepep":
        raise ValueError(f"{reason}: choose the all_to_all exchange")
    level = logging.WARNING if on_gpu() else logging.INFO
    logger.log(level, "Ranks exchange tokens through all_to_all, since %s", reason)
    return _all_to_all(ranks)


def _why_not_deepep(ranks: int, experts: int, hidden: int, dtype: str) -> str | None:
    """For groups of this many ranks. A reason in any of them holds for all."""
    if not on_gpu():
        return "DeepEP needs GPUs"
    if group.of_size(ranks).some_group_lacks_nvlink:
        return "DeepEP needs NVLink between every two of a group's GPUs on a host, and these lack it"

    world = group.world()
    if world.spans_hosts(ranks) and not all(world.have_rdma):
        return f"DeepEP needs RDMA between hosts, and rank {world.have_rdma.index(False)} has no device for it"

    groups = world.hosts_of_groups(ranks)
    reasons = (deepep.unsupported_reason(hosts, experts, hidden, dtype) for hosts in groups)
    return next(filter(None, reasons), None)


@functools.cache
def _all_to_all(ranks: int) -> Exchange:
    shares_a_card = group.world().shares_a_card
    if shares_a_card:
        logger.warning("NCCL refuses ranks that share a GPU, so all_to_all goes through the host, uncaptured")

    own = group.of_size(ranks)
    return AllToAll(own.nccl if on_gpu() and not shares_a_card else own.gloo, torch_device())


@functools.cache
def _deepep(ranks: int, hidden: int) -> Exchange:
    across_nodes = group.world().spans_hosts(ranks)
    if across_nodes:
        logger.warning("Across nodes DeepEP cannot be captured: every MoE layer runs Python and waits for the device")

    own = group.of_size(ranks)
    _check_all_can_load_deepep(own)
    return deepep.DeepEP(own.gloo, torch_device(), hidden, across_nodes)


def _check_all_can_load_deepep(own: group.Group) -> None:
    """Or the ranks that can would wait, inside DeepEP, for one that cannot."""
    channel = Channel(own.gloo)
    try:
        deepep.library()
    except ImportError:
        channel.send_numbers([False]).result()
        raise

    for rank, (has_loaded,) in zip(own.members, channel.send_numbers([True]).result(), strict=True):
        if not has_loaded:
            raise ImportError(f"rank {rank} cannot load DeepEP: install it there, or choose the all_to_all exchange")
