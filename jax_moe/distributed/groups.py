"""Splitting a job's ranks into expert groups."""

import itertools
import logging
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from bridge.exchange import group, meshes
from jax_moe.distributed.ranks import everyone, group_of

logger = logging.getLogger(__name__)

GROUPS = "groups"
EXPERTS = "experts"


def in_groups(devices: np.ndarray, size: int) -> Mesh:
    """Return a mesh of the job's devices, with a row for each group. Every rank must call this at the same point."""
    if devices.size % size:
        raise ValueError(f"expert_parallel_size {size} must divide the number of ranks, which is {devices.size}")
    mesh = Mesh(devices.reshape(-1, size), (GROUPS, EXPERTS))
    group_of(mesh)  # Connect now: that takes every rank, and later each group goes at its own pace.
    return mesh


def default_group_size() -> int:
    """Return the number of ranks on a host, or that of all ranks if the hosts differ in it."""
    ranks = everyone().size
    if ranks == 1:
        return 1

    size, *other_sizes = {len(list(neighbours)) for _, neighbours in itertools.groupby(group.world().hosts)}
    if other_sizes:
        logger.warning("All ranks form one group, since the hosts do not have equally many consecutive ranks")
        return ranks
    if size < ranks:
        logger.info("Ranks exchange tokens only inside a host: there are %d groups of %d", ranks // size, size)
    return size


def single_group_unless(mesh: Mesh, fits: Callable[[int], bool]) -> Mesh:
    """Return the mesh as it is if the model `fits` the ranks of each group, and otherwise as one group."""
    size = meshes.group_size(mesh)
    if size == mesh.size:
        return mesh

    ranks = everyone()
    with ranks.synchronized():
        fits_here = fits(size)
    if all(ranks.all_gather(fits_here)):
        return mesh
    logger.warning("All ranks form one group instead, since the %d of one host cannot hold or share the experts", size)
    return in_groups(mesh.devices, mesh.size)
