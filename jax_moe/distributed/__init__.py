"""Several processes, each with one GPU, its own requests and its share of the experts."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bridge.exchange import group, meshes, rendezvous
from bridge.interop import card_uuid, gpu_count
from jax_moe.distributed import groups, memory
from jax_moe.distributed.ranks import everyone
from jax_moe.validation import check_integer

__all__ = ["initialize"]

logger = logging.getLogger(__name__)

_VISIBLE_GPUS = "jax_cuda_visible_devices"
_HEARTBEAT_SECONDS = 40  # For a host that vanishes without closing its connections. JAX's default is 100.


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    *,
    expert_parallel_size: int | None = None,
    **options: Any,
) -> Mesh:
    """Start or join a job, and return its mesh, which has one device of each process.

    The mesh has the axes `groups` and `experts`. A group holds all the experts, and exchanges no token with another.
    It has `expert_parallel_size` consecutive ranks, or by default those of one host.

    The other arguments are those of `jax.distributed.initialize`, which finds them itself under SLURM and Open MPI.
    Either JAX's job or torch's may be running already. Without `local_device_ids`, the processes of a host take its
    GPUs in turn. From here on, a rank that dies or raises an uncaught exception ends all the others.
    """
    if expert_parallel_size is not None:
        check_integer("expert_parallel_size", expert_parallel_size, 1)

    if not jax.distributed.is_initialized():
        torch_job = group.torch_job()
        if torch_job is not None:
            process_id, num_processes = torch_job
            coordinator_address = coordinator_address or group.address_from_torch()

        address = coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS", "")
        host, _, _ = address.rpartition(":")
        if rendezvous.is_loopback(host):
            options.setdefault("coordinator_bind_address", address)  # JAX would listen on every interface.
        options.setdefault("heartbeat_timeout_seconds", _HEARTBEAT_SECONDS)

        if address and num_processes is not None and process_id is not None:
            options.setdefault("cluster_detection_method", "deactivate")  # There is nothing left to find.

        visible_gpus = jax.config.values[_VISIBLE_GPUS]
        jax.distributed.initialize(coordinator_address, num_processes, process_id, local_device_ids, **options)
        if local_device_ids is None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            jax.config.update(_VISIBLE_GPUS, visible_gpus)  # JAX goes by the cluster's task, whatever GPUs it sees.
        _take_a_gpu()

    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    meshes.check(Mesh(devices, (groups.EXPERTS,)))

    ranks = everyone()  # Starts the watchdog.
    ranks.check_same("other groups", {"expert_parallel_size": expert_parallel_size})
    return groups.in_groups(devices, expert_parallel_size or groups.default_group_size())


def _take_a_gpu() -> None:
    """Choose this rank's GPU. Call this before JAX's backend starts, or it takes most of every GPU of the host."""
    rank = rendezvous.rank()
    count = 0 if jax.config.values["jax_platforms"] == "cpu" else gpu_count()
    # An index tells nothing: with a container or a cgroup for each card, every rank calls its own card 0.
    gpus = [card_uuid(index) for index in range(count)]

    # The ranks that see the same GPUs take them in turn.
    turn = rendezvous.share("visible-cards", gpus)[:rank].count(gpus)
    if gpus and jax.config.values[_VISIBLE_GPUS] == "all":
        jax.config.update(_VISIBLE_GPUS, str(turn % count))

    chosen = jax.config.values[_VISIBLE_GPUS].split(",")
    own = [uuid for index, uuid in enumerate(gpus) if str(index) in chosen]
    sharers = rendezvous.share("cards", own).count(own)
    if own and sharers > 1:
        logger.warning("Rank %d is one of %d on its GPU: they take turns, which is correct but slow", rank, sharers)
    memory.share_device(sharers)
