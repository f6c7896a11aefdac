"""The `torch.distributed` groups of a `jax.distributed` job."""

import functools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from bridge.exchange import rendezvous
from bridge.exchange.channel import Channel
from bridge.exchange.store import open_store
from bridge.interop import nvml
from bridge.interop.device import card, card_uuid, on_gpu, torch_device

_STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=365)  # A rank may wait any time for work. A dead peer closes its connection.
_RDMA_DEVICES = Path("/dev/infiniband")  # RoCE's are there too. A container has them only if it may use them.
_HOPPER = (9, 0)


class TorchJob(NamedTuple):
    rank: int
    size: int


def torch_job() -> TorchJob | None:
    """This process's place, if the caller has started `torch.distributed`."""
    if not dist.is_initialized():
        return None
    return TorchJob(dist.get_rank(), dist.get_world_size())


def address_from_torch() -> str:
    """A free port on rank 0 of the caller's torch job, for JAX's coordinator."""
    message = [""]
    if dist.get_rank() == 0:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        address, _ = rendezvous.route_to(host)
        with address.listen() as listener:
            port = listener.getsockname()[1]
        is_ipv6 = ":" in host
        message = [f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"]

    dist.broadcast_object_list(message, group=dist.new_group(backend="gloo"))
    return message[0]


def _start_torch() -> None:
    address = rendezvous.own_address()
    if address.interface:  # Left alone, both libraries go by the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", address.interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={address.interface}")

    dist.init_process_group("gloo", store=open_store(address), rank=rendezvous.rank(), world_size=rendezvous.ranks())


def _new_group(backend: str, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """This process's, of the groups of `size` consecutive ranks. Every process takes part in making them all."""
    firsts = range(0, rendezvous.ranks(), size)
    groups = [dist.new_group(list(range(first, first + size)), timeout, backend) for first in firsts]
    own = groups[rendezvous.rank() // size]
    assert isinstance(own, dist.ProcessGroup)
    return own


class World(NamedTuple):
    """Where each rank of the job is."""

    hosts: Sequence[str]
    cards: Sequence[str]  # The UUID of each rank's GPU. It is empty on a CPU.
    have_rdma: Sequence[bool]
    are_before_hopper: Sequence[bool]

    @property
    def shares_a_card(self) -> bool:
        return all(self.cards) and len(set(self.cards)) < len(self.cards)

    def hosts_of_groups(self, size: int) -> list[Sequence[str]]:
        return [self.hosts[first : first + size] for first in range(0, len(self.hosts), size)]

    def spans_hosts(self, size: int) -> bool:
        """Return whether any group of this size has ranks on several hosts."""
        return any(len(set(hosts)) > 1 for hosts in self.hosts_of_groups(size))


@functools.cache
def world() -> World:
    """Every process must make its first call at the same point."""
    rank = rendezvous.rank()
    size = rendezvous.ranks()

    # Each rank's XLA chooses when to record a graph. NCCL can hang if only the recording ranks register their buffers.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")

    job = torch_job()
    if job is None:
        _start_torch()
    elif job != (rank, size):
        raise ValueError(f"this is rank {rank} of {size} in JAX, but {job.rank} of {job.size} in torch")

    return World(*zip(*rendezvous.share("places", _own_place()), strict=True))


def _own_place() -> tuple[str, str, bool, bool]:
    """Return this rank's entry in each field of `World`."""
    uuid = card_uuid(torch_device()) if on_gpu() else ""
    return socket.gethostname(), uuid, any(_RDMA_DEVICES.glob("uverbs*")), on_gpu() and card().capability < _HOPPER


class Group:
    """This process and its neighbours. Each use has a torch group of its own, since two threads run at once."""

    def __init__(self, size: int) -> None:
        hosts, cards, *_ = world()
        rank = rendezvous.rank()
        first = rank - rank % size
        self.members = range(first, first + size)

        self.channel = Channel(_new_group("gloo", size, _IDLE_TIMEOUT))
        self.arrivals = Channel(_new_group("gloo", size, _IDLE_TIMEOUT))  # For the thread that launches a program.
        self.gloo = _new_group("gloo", size, _STEP_TIMEOUT)

        # A rank can ask about its own host only, and all groups must choose the same exchange.
        neighbours = [cards[member] for member in self.members if hosts[member] == hosts[rank]]
        self.has_nvlink = nvml.have_nvlink(neighbours)
        self.some_group_lacks_nvlink = any(rendezvous.share(f"lacks-nvlink-{size}", self.has_nvlink is False))

    @functools.cached_property
    def nccl(self) -> dist.ProcessGroup:
        return _new_group("nccl", len(self.members), _STEP_TIMEOUT)


@functools.cache
def of_size(size: int) -> Group:
    """Splits the job into groups of consecutive ranks. Every process must make its first call at the same point."""
    return Group(size)
