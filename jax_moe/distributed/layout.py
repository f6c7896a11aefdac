"""Splitting a job's ranks into expert groups."""

from jax.sharding import Mesh

from jax_moe.distributed.ranks import group_of

GROUPS = "groups"
EXPERTS = "experts"


def check_group_size(size: int, ranks: int) -> None:
    if size < 1 or ranks % size:
        raise ValueError(f"{ranks} ranks do not split into groups of {size}: the expert parallel size must divide them")


def in_groups(mesh: Mesh, size: int) -> Mesh:
    """The same devices, with a row for each group. Every rank must call this at the same point."""
    check_group_size(size, mesh.size)
    grouped = Mesh(mesh.devices.reshape(-1, size), (GROUPS, EXPERTS))
    group_of(grouped)  # Connecting takes every rank of the job, and later each group goes at its own pace.
    return grouped
