"""Splitting a job's ranks into expert groups."""

import itertools
import logging
from collections.abc import Callable

from jax.sharding import Mesh

from bridge.exchange import group
from jax_moe.distributed.ranks import everyone, group_of

logger = logging.getLogger(__name__)

GROUPS = "groups"
EXPERTS = "experts"


def in_groups(mesh: Mesh, size: int) -> Mesh:
    """The same devices, with a row for each group. Every rank must call this at the same point."""
    if mesh.size % size:
        raise ValueError(f"expert_parallel_size {size} must divide the number of ranks, which is {mesh.size}")
    grouped = Mesh(mesh.devices.reshape(-1, size), (GROUPS, EXPERTS))
    group_of(grouped)  # Connecting takes every rank of the job, and later each group goes at its own pace.
    return grouped


def by_hosts(mesh: Mesh, fits: Callable[[int], bool]) -> Mesh:
    """A group on each host, if the model `fits` that many ranks, and otherwise `mesh` as it is."""
    if mesh.size == 1 or len(set(group.world().hosts)) == 1:
        return mesh

    size, *other_sizes = {len(list(ranks)) for _, ranks in itertools.groupby(group.world().hosts)}
    if other_sizes:
        logger.warning("All ranks form one group, since the hosts do not have equally many consecutive ranks")
        return mesh

    ranks = everyone()
    with ranks.synchronized():
        fits_here = fits(size)
    if not all(ranks.all_gather(fits_here)):
        logger.warning("All ranks form one group, since the %d of one host cannot hold or share the experts", size)
        return mesh

    logger.info("Ranks exchange tokens only inside a host: there are %d groups of %d", mesh.size // size, size)
    return in_groups(mesh, size)
