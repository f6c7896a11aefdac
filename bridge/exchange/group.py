"""The `torch.distributed` groups of a `jax.distributed` job."""

import functools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import jax
import torch
import torch.distributed as dist

from bridge.exchange import rendezvous
from bridge.interop.device import on_gpu, torch_device

_STEP_TIMEOUT = timedelta(minutes=10)
_IDLE_TIMEOUT = timedelta(days=365)  # A rank may wait any time for work. A dead peer closes its connection.


def torch_job() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if the caller has started `torch.distributed`."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


def address_from_torch() -> str:
    """A free port on rank 0 of the caller's torch job, for JAX's coordinator."""
    choice: list[Any] = [None]
    if dist.get_rank() == 0:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        with rendezvous.route_to(host)[0].listen() as listener:
            choice = [f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"]
    dist.broadcast_object_list(choice, group=dist.new_group(backend="gloo"))
    return choice[0]


def _start_torch() -> None:
    rank, ranks, address = rendezvous.rank(), rendezvous.ranks(), rendezvous.own_address()
    if address.interface:  # Left alone, both libraries go by the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", address.interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={address.interface}")
    # Given only a port, the store would listen on every interface.
    listener = address.listen() if rank == 0 else None
    host, port = rendezvous.share("store", listener and listener.getsockname()[:2])[0]
    store = dist.TCPStore(host, port, ranks, rank == 0, master_listen_fd=listener.detach() if listener else None)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


class Group:
    """All the processes. Each use has a group of its own, since XLA's thread and the caller's run at the same time."""

    def __init__(self) -> None:
        self.rank, self.size = rendezvous.rank(), rendezvous.ranks()
        if torch_job() is None:
            _start_torch()
        elif torch_job() != (self.rank, self.size):
            raise ValueError(f"this is rank {self.rank} of {self.size} in JAX, but (rank, size) {torch_job()} in torch")
        self._control: Any = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self.gloo: Any = dist.new_group(backend="gloo", timeout=_STEP_TIMEOUT)
        card = str(torch.cuda.get_device_properties(torch_device()).uuid) if on_gpu() else None
        self.hosts, cards = zip(*rendezvous.share("places", (socket.gethostname(), card)), strict=True)
        self.shares_a_card = on_gpu() and len(set(cards)) < self.size

    @functools.cached_property
    def nccl(self) -> Any:
        return dist.new_group(backend="nccl", timeout=_STEP_TIMEOUT)

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, on the host. All must give equally many."""
        return self._gather(torch.tensor(numbers, dtype=torch.int64)).tolist()

    def gather_bytes(self, data: bytes, sizes: Sequence[int]) -> list[bytes]:
        rows = self._gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8))
        return [row[:size].tobytes() for row, size in zip(rows.numpy(), sizes, strict=True)]

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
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
