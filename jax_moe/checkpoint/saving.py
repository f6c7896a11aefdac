"""Writing a live model as a checkpoint, or its adapters as PEFT's folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jax_moe.checkpoint import parameters, writing
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG
from jax_moe.checkpoint.formats import orbax, peft
from jax_moe.checkpoint.formats.peft.contents import module_of
from jax_moe.checkpoint.merging import MergedModel, check_nothing_added, held_at
from jax_moe.checkpoint.parameters import Parameter
from jax_moe.checkpoint.storage.staging import Stage, staged
from jax_moe.distributed.ranks import Ranks, group_of, ranks_of
from jax_moe.model import Model, lora, sharding
from jax_moe.model.constant import Constant
from jax_moe.model.lora import HostAdapter, Site
from jax_moe.model.low_rank import Base, LowRank


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model, its adapters merged in, as an Orbax checkpoint that `load` restores on any mesh.

    Packed experts cannot take a merge, so their adapters are stored beside the weights, and `load` puts them on again.

    `path` must not exist yet. On a mesh every process calls this, with one path: on a file system
    that they share, or in an object store, such as `gs://bucket/run`.
    """
    mesh = model.mesh
    ranks = ranks_of(mesh)
    _check_job(model)

    merged = MergedModel(model)

    with staged(path, ranks) as stage:
        for group, members in writing.each_group(merged.specs, show_progress=ranks.rank == 0):
            tensors = merged.tensors(members)
            if stage.is_shared:
                orbax.write_group(_place_of(group, stage), tensors if mesh is None else sharding.join(tensors, mesh))
            else:
                _write_on_rank_0(stage, group, _gathered(tensors, members, group_of(mesh)), ranks)
            del tensors  # Before the next layer's copy is made.

        if merged.unmerged:
            write_adapter(stage.folder, merged.model, merged.unmerged, whole=[], base=Base())

        if ranks.rank == 0:
            merged.updates.report_rounding()
            values = writing.config_values(model.config, model.tokenizer, merged.packed)
            if all(
                isinstance(held_at(merged.model, spec), Constant) for spec in merged.specs if spec.role == "out_bias"
            ):
                values["attention_bias"] = False
            (stage.folder / orbax.MANIFEST).write_text(orbax.MANIFEST_TEXT)
            writing.finish(stage.folder, values, model.tokenizer)


def save_adapter(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the adapters of `add_lora` or `load`, and the tokenizer, as a folder that PEFT and `load` read.

    Any other weight that has changed since `load` is stored whole, in PEFT's `modules_to_save`. A change that PEFT
    cannot hold is refused. `path` is as for `save`.
    """
    ranks = ranks_of(model.mesh)
    _check_job(model)
    if any(isinstance(module, nnx.LoRA) for _, module in nnx.iter_modules(model)):
        raise ValueError("save_adapter writes the adapters of add_lora, but the model has an nnx.LoRA: use save")

    own_part = sharding.own_part(model, model.mesh)
    adapters = lora.adapters_of(own_part)
    if not adapters:
        raise ValueError("the model has no adapters: call add_lora first")

    with ranks.synchronized(), jax.set_mesh(None):
        check_nothing_added(own_part)
        whole = _parameters_to_save(own_part)
    with staged(path, ranks, ADAPTER_CONFIG) as stage:
        write_adapter(stage.folder, own_part, adapters, whole, model.base)


def _parameters_to_save(model: Model) -> list[Parameter]:
    """Return every parameter of each module in which one differs from the base's."""
    trainable = parameters.trainable_parameters(model)
    checksums = parameters.checksums(model)
    changed = [each for each in trainable if checksums[each.name] != model.base.checksums.get(each.name)]

    adapted = {module_of(model.config, site) for site in lora.adapters_of(model)}
    for parameter in changed:
        if not parameter.module or parameter.module in adapted or parameter.name not in model.base.checksums:
            raise ValueError(
                f"{parameter.name} has changed since it was loaded, and an adapter's folder cannot hold sinks, "
                "experts, or a layer that has an adapter too: use save, which writes the whole model"
            )

    modules = {parameter.module for parameter in changed}
    return [parameter for parameter in trainable if parameter.module in modules]


def write_adapter(
    folder: Path, model: Model, adapters: Mapping[Site, LowRank], whole: list[Parameter], base: Base
) -> None:
    """Every rank calls this with its own part of the model and of the adapters."""
    ranks = ranks_of(model.mesh)
    low_rank = {site: _on_host(adapter, site.per_expert, group_of(model.mesh)) for site, adapter in adapters.items()}
    with ranks.synchronized(), jax.set_mesh(None):
        if ranks.rank == 0:
            contents = peft.Contents(low_rank, {each: parameters.values_of(model, each) for each in whole})
            peft.write(folder, contents, model.config, base, model.tokenizer)


def _check_job(model: Model) -> None:
    if model.mesh is None and jax.process_count() > 1:
        raise ValueError("in a job of several processes, save needs a model that was loaded on the job's mesh")


def _on_host(adapter: LowRank, per_expert: bool, ranks: Ranks) -> HostAdapter:
    a = np.asarray(adapter.a[...], np.float32)
    b = np.asarray(adapter.b[...], np.float32)
    if per_expert:
        return HostAdapter(ranks.concatenate(a), ranks.concatenate(b), adapter.alpha)
    return HostAdapter(a, b, adapter.alpha)


def _place_of(group: str, stage: Stage) -> Path:
    return stage.folder / orbax.WEIGHTS / group


def _gathered(tensors: dict[str, jax.Array], group: list[TensorSpec], ranks: Ranks) -> dict[str, np.ndarray]:
    """On the host, with the experts of all these ranks."""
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
