"""How tokens and experts lie on a mesh.

Tokens are shared out over all its devices, and experts along its last axis. So on a mesh of two axes, each row is an
expert group: it holds all the experts, and its ranks exchange tokens only among themselves.
"""

import jax
from jax.sharding import Mesh, PartitionSpec


def check(mesh: Mesh) -> None:
    if len(mesh.axis_names) not in (1, 2):
        raise ValueError(f"the mesh must have one axis, or two for groups and their experts, not {mesh.axis_names}")

    owners = [device.process_index for device in mesh.devices.flat]
    if len(set(owners)) < len(owners):
        raise ValueError(
            "the mesh has several devices of one process: start one process for each GPU, and give each its own in "
            "jax_moe.distributed.initialize(local_device_ids=[...])"
        )
    if mesh.size > 1 and owners != list(range(jax.process_count())):
        raise ValueError("the mesh must have every process, in order: use the one from jax_moe.distributed.initialize")


def group_size(mesh: Mesh | None) -> int:
    """The ranks that share out the experts."""
    return 1 if mesh is None else mesh.axis_sizes[-1]


def by_rows(mesh: Mesh) -> PartitionSpec:
    return PartitionSpec(mesh.axis_names)


def by_experts(mesh: Mesh) -> PartitionSpec:
    return PartitionSpec(mesh.axis_names[-1])


def spans_ranks(mesh: Mesh) -> bool:
    """False inside the caller's own `shard_map` over the mesh, where arrays are one rank's already."""
    return mesh.size > 1 and mesh.axis_names[-1] not in jax.sharding.get_abstract_mesh().manual_axes


def check_experts_divide(experts: int, ranks: int) -> None:
    """`ranks` are those of one group."""
    if experts % ranks:
        raise ValueError(
            f"{experts} experts do not divide among {ranks} ranks: choose an expert parallel size that divides them"
        )


def check_batch_divides(count: int, what: str, ranks: int) -> None:
    if count % ranks:
        raise ValueError(f"{count} {what} do not divide among {ranks} ranks: pad them to a multiple of {ranks}")
