"""Writing a live model as a checkpoint."""

import operator
import os
from pathlib import Path

import jax

from bridge.experts import in_checkpoint_order
from jax_moe.checkpoint import orbax, writing
from jax_moe.checkpoint.canonical import EXPERTS_PATH, TensorSpec, tensor_specs
from jax_moe.checkpoint.staging import staged
from jax_moe.distributed.ranks import ranks_of
from jax_moe.model import Model, adapters, sharding


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model, its `nnx.LoRA` adapters merged in, as an Orbax checkpoint that `load` restores on any mesh.

    `path` must not exist yet. On a mesh every process calls this, with one path on a file system that they share.
    """
    mesh = model.mesh
    ranks = ranks_of(mesh)
    if mesh is None and jax.process_count() > 1:
        raise ValueError("in a job of several processes, save needs a model that was loaded on the job's mesh")

    own_part = sharding.own_part(adapters.merged(model), mesh)
    packed = own_part.blocks[0].moe.experts.layout != "dense"
    specs = tensor_specs(model.config, packed)

    with staged(Path(path), ranks) as folder:
        for group, members in writing.each_group(specs, show_progress=ranks.rank == 0):
            tensors = _tensors_of(own_part, members)
            if mesh is not None:
                tensors = sharding.join(tensors, mesh)
            orbax.write_group(folder / orbax.WEIGHTS / group, tensors)
            del tensors  # Before the next layer's copy is made.

        if ranks.rank == 0:
            (folder / orbax.MANIFEST).write_text(orbax.MANIFEST_TEXT)
            writing.finish(folder, writing.config_values(model.config, model.tokenizer, packed), model.tokenizer)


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
