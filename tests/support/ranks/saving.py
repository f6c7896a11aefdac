"""Checks of loading and saving checkpoints."""

import numpy as np

import jax_moe
from tests.support.ranks import job
from tests.support.ranks.job import (
    FOLDER,
    GIVEN,
    RANK,
    group_size,
    own,
    shard,
)


def other_weights():
    """Rank 1 loads a copy of the checkpoint in which one value differs, or none."""
    for name in ("none", "layers.1.qkv", "head", "layers.0.experts.down_scales"):
        try:
            jax_moe.load(FOLDER / f"changed-{name}" if RANK == 1 else GIVEN["mxfp4"], mesh=job.mesh)
        except ValueError as error:
            assert f"rank 1 has another model: its checksum of {name} is" in str(error)
        else:
            assert name == "none"


def restore():
    got = jax_moe.load(FOLDER / "saved", mesh=job.mesh)(np.array(GIVEN["ids"]))
    want = np.concatenate([np.load(FOLDER / f"saved-{rank}.npy") for rank in range(2)])
    np.testing.assert_allclose(shard(got), own(want), atol=1e-4)


def save():
    jax_moe.save(jax_moe.load(GIVEN["dense"], mesh=job.mesh), FOLDER / f"saved-in-groups-of-{group_size()}")


def restore_all():
    for size in (1, 2, 4):
        got = jax_moe.load(FOLDER / f"saved-in-groups-of-{size}", mesh=job.mesh)(np.array(GIVEN["ids"]))
        np.testing.assert_allclose(shard(got), own(np.load(FOLDER / "logits.npy")), atol=1e-4)
