"""The `torch.distributed` groups of a `jax.distributed` job."""

import functools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import jax
import torch
import torch.distributed as dist

from bridge.exchange import rendezvous
from bridge.exchange.store import open_store
from bridge.interop import nvml
from bridge.interop.device import card_uuid, on_gpu, torch_device

_STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=365)  # A rank may wait any time for work. A dead peer closes its connection.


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


def _new_group(backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Of all the processes."""
    group = dist.new_group(backend=backend, timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


class Group:
    """All the processes. Each use has a group of its own, since XLA's thread and the caller's run at the same time."""

    def __init__(self) -> None:
        self.rank = rendezvous.rank()
        self.size = rendezvous.ranks()

        job = torch_job()
        if job is None:
            _start_torch()
        elif job != (self.rank, self.size):
            raise ValueError(f"this is rank {self.rank} of {self.size} in JAX, but {job.rank} of {job.size} in torch")

        self._control = _new_group("gloo", _IDLE_TIMEOUT)
        self.gloo = _new_group("gloo", _STEP_TIMEOUT)

        # Each rank's host, and the UUID of its GPU.
        self.hosts = tuple(rendezvous.share("host-names", socket.gethostname()))
        self.cards = tuple(rendezvous.share("card-uuids", card_uuid(torch_device()) if on_gpu() else ""))
        self.shares_a_card = on_gpu() and len(set(self.cards)) < self.size

        # A rank can ask about its own host only, and all must choose the same exchange.
        own_host = self.hosts[self.rank]
        neighbours = [card for card, host in zip(self.cards, self.hosts, strict=True) if host == own_host]
        self.lacks_nvlink = any(rendezvous.share("lacks-nvlink", nvml.lack_nvlink(neighbours)))

    @functools.cached_property
    def nccl(self) -> dist.ProcessGroup:
        return _new_group("nccl", _STEP_TIMEOUT)

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, on the host. All must give equally many."""
        return self._gather(torch.tensor(numbers, dtype=torch.int64)).tolist()

    def gather_bytes(self, data: bytes, sizes: Sequence[int]) -> list[bytes]:
        """Every rank's `data`, given all their sizes."""
        padded = bytearray(data.ljust(max(sizes)))
        rows = self._gather(torch.frombuffer(padded, dtype=torch.uint8)).numpy()
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        """From [length] to [ranks, length]."""
        rows = own.new_empty((self.size, len(own)))
        # One round of messages, where gloo's all-gather takes one for each rank.
        dist.all_to_all_single(rows, own.repeat(self.size, 1), group=self._control)
        return rows


@functools.cache
def world() -> Group:
    """Every process must make its first call at the same point."""
    return Group()


def axis_of(mesh: jax.sharding.Mesh) -> str:
    """The axis of a mesh that can carry experts."""
    if len(mesh.axis_names) != 1:
        raise ValueError(f"the mesh must have one axis, for both tokens and experts, not {mesh.axis_names}")

    owners = [device.process_index for device in mesh.devices.flat]
    if len(set(owners)) < len(owners):
        raise ValueError(
            "the mesh has several devices of one process: start one process for each GPU, and give each its own in "
            "jax_moe.distributed.initialize(local_device_ids=[...])"
        )
    if mesh.size > 1 and owners != list(range(jax.process_count())):
        raise ValueError("the mesh must have every process, in order: use the one from jax_moe.distributed.initialize")
    return mesh.axis_names[0]


def check_divides(count: int, what: str, mesh: jax.sharding.Mesh) -> None:
    if count % mesh.size:
        raise ValueError(
            f"{count} {what} do not divide among {mesh.size} ranks: use a number of ranks that divides them"
        )
