"""Writing a live model as a checkpoint."""

import operator
import os
from pathlib import Path

import jax
import numpy as np

from bridge.experts import in_checkpoint_order
from jax_moe.checkpoint import orbax, writing
from jax_moe.checkpoint.canonical import EXPERTS_PATH, TensorSpec, tensor_specs
from jax_moe.checkpoint.staging import Stage, staged
from jax_moe.distributed.ranks import Ranks, ranks_of
from jax_moe.model import Model, adapters, sharding


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model, its `nnx.LoRA` adapters merged in, as an Orbax checkpoint that `load` restores on any mesh.

    `path` must not exist yet. On a mesh every process calls this, with one path: on a file system
    that they share, or in an object store, such as `gs://bucket/run`.
    """
    mesh = model.mesh
    ranks = ranks_of(mesh)
    if mesh is None and jax.process_count() > 1:
        raise ValueError("in a job of several processes, save needs a model that was loaded on the job's mesh")

    own_part = sharding.own_part(adapters.merged(model), mesh)
    packed = own_part.blocks[0].moe.experts.layout != "dense"
    specs = tensor_specs(model.config, packed)

    with staged(path, ranks) as stage:
        for group, members in writing.each_group(specs, show_progress=ranks.rank == 0):
            tensors = _tensors_of(own_part, members)
            if stage.is_shared:
                orbax.write_group(_place_of(group, stage), tensors if mesh is None else sharding.join(tensors, mesh))
            else:
                _write_on_rank_0(stage, group, _gathered(tensors, members, ranks), ranks)
            del tensors  # Before the next layer's copy is made.

        if ranks.rank == 0:
            values = writing.config_values(model.config, model.tokenizer, packed)
            (stage.folder / orbax.MANIFEST).write_text(orbax.MANIFEST_TEXT)
            writing.finish(stage.folder, values, model.tokenizer)


def _place_of(group: str, stage: Stage) -> Path:
    return stage.folder / orbax.WEIGHTS / group


def _gathered(tensors: dict[str, jax.Array], group: list[TensorSpec], ranks: Ranks) -> dict[str, np.ndarray]:
    """On the host, with the experts of all ranks."""
    whole = {}
    for spec in group:
        own = np.asarray(tensors[spec.name].copy())  # JAX keeps a host copy for as long as its array lives.
        whole[spec.name] = ranks.concatenate(own) if spec.per_expert else own
    return whole


def _write_on_rank_0(stage: Stage, group: str, tensors: dict[str, np.ndarray], ranks: Ranks) -> None:
    with ranks.synchronized():
        if ranks.rank == 0:
            orbax.write_group(_place_of(group, stage), tensors, alone=True)
            stage.flush()


def _tensors_of(model: Model, group: list[TensorSpec]) -> dict[str, jax.Array]:
    """One group of this rank's tensors, by name."""
    layer = group[0].layer
    if layer is None:
        return {spec.name: operator.attrgetter(spec.path)(model)[...] for spec in group}

    block = model.blocks[layer]
    with jax.set_mesh(None):
        experts = in_checkpoint_order(block.moe.expert_arrays)  # A kernel's layout is never stored.

        tensors = {}
        for spec in group:
            if spec.per_expert:
                tensors[spec.name] = operator.attrgetter(spec.path.removeprefix(EXPERTS_PATH))(experts)
            else:
                tensors[spec.name] = operator.attrgetter(spec.path)(block)[...]
    return tensors
