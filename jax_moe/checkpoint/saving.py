"""Writing a live model as a checkpoint, or its adapters as PEFT's folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bridge.experts import in_checkpoint_order
from jax_moe.checkpoint import parameters, writing
from jax_moe.checkpoint.canonical import EXPERTS_PATH, TensorSpec
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG
from jax_moe.checkpoint.formats import orbax, peft
from jax_moe.checkpoint.formats.peft.contents import module_of
from jax_moe.checkpoint.merging import Update, Updates
from jax_moe.checkpoint.parameters import Parameter, specs_of, variable_for
from jax_moe.checkpoint.storage.staging import Stage, staged
from jax_moe.distributed.ranks import Ranks, group_of, ranks_of
from jax_moe.model import Model, lora, sharding
from jax_moe.model.constant import Constant
from jax_moe.model.layers import Attention, Block, MoE
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.model.lora import HostAdapter, Site
from jax_moe.model.lora.low_rank import Base, LowRank

_OWN_MODULES = (Model, nnx.List, Block, Attention, MoE, Linear, RMSNorm, LowRank)
_ADAPTER_ATTRIBUTES = {"lora", "experts_lora", "router_lora"}  # Of a block's attention and MoE.


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model, its adapters merged in, as an Orbax checkpoint that `load` restores on any mesh.

    Packed experts cannot take a merge, so their adapters are stored beside the weights, and `load` puts them on again.

    `path` must not exist yet. On a mesh every process calls this, with one path: on a file system
    that they share, or in an object store, such as `gs://bucket/run`.
    """
    mesh = model.mesh
    ranks = ranks_of(mesh)
    _check_job(model)

    merged = _MergedModel(model)

    with staged(path, ranks) as stage:
        for shard, specs in writing.each_shard(merged.specs, show_progress=ranks.rank == 0):
            tensors = merged.tensors(specs)
            if stage.is_shared:
                orbax.write_shard(stage.folder, shard, tensors if mesh is None else sharding.join(tensors, mesh))
            else:
                _write_on_rank_0(stage, shard, _gathered(tensors, specs, group_of(mesh)), ranks)
            del tensors  # Before the next layer's copy is made.

        if merged.unmerged:
            write_adapter(stage.folder, merged.model, merged.unmerged, whole=[], base=Base())

        if ranks.rank == 0:
            merged.updates.report_rounding()
            values = writing.config_values(model.config, model.tokenizer, merged.packed)
            biases = [variable_for(merged.model, spec) for spec in merged.specs if spec.role == "out_bias"]
            if all(isinstance(bias, Constant) for bias in biases):
                values["attention_bias"] = False
            orbax.write_manifest(stage.folder)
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
        _check_nothing_added(own_part)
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
    """Write PEFT's folder. Every rank calls this with its own part of the model and of the adapters."""
    ranks = ranks_of(model.mesh)
    low_rank = {site: _on_host(adapter, site.per_expert, group_of(model.mesh)) for site, adapter in adapters.items()}
    with ranks.synchronized(), jax.set_mesh(None):
        if ranks.rank == 0:
            weights = peft.AdapterWeights(low_rank, {each: parameters.values_of(model, each) for each in whole})
            peft.write(folder, weights, model.config, base, model.tokenizer)


def _check_job(model: Model) -> None:
    if model.mesh is None and jax.process_count() > 1:
        raise ValueError("in a job of several processes, save needs a model that was loaded on the job's mesh")


def _on_host(adapter: LowRank, per_expert: bool, ranks: Ranks) -> HostAdapter:
    a = np.asarray(adapter.a[...], np.float32)
    b = np.asarray(adapter.b[...], np.float32)
    if per_expert:
        return HostAdapter(ranks.concatenate(a), ranks.concatenate(b), adapter.alpha)
    return HostAdapter(a, b, adapter.alpha)


def _gathered(tensors: dict[str, jax.Array], specs: list[TensorSpec], ranks: Ranks) -> dict[str, np.ndarray]:
    """Copy the tensors to the host, with the experts of all these ranks."""
    whole = {}
    for spec in specs:
        own = np.asarray(tensors[spec.name].copy())  # JAX keeps a host copy for as long as its array lives.
        whole[spec.name] = ranks.concatenate(own) if spec.per_expert else own
    return whole


def _write_on_rank_0(stage: Stage, shard: str, tensors: dict[str, np.ndarray], ranks: Ranks) -> None:
    with ranks.synchronized():
        if ranks.rank == 0:
            orbax.write_shard(stage.folder, shard, tensors, alone=True)
            stage.flush()


def _check_nothing_added(model: Model) -> None:
    """Refuse a model with a module or a variable of the user's own, which no checkpoint has a place for."""
    for path, module in nnx.iter_modules(model):
        if type(module) not in _OWN_MODULES:
            raise ValueError(
                f"the {type(module).__name__} at {_dotted(path) or 'the top'} cannot be saved: a checkpoint holds the "
                "model's own layers, add_lora's adapters, and plain nnx.LoRA wrappers. Store nnx.state(model) instead"
            )

    known = {spec.path if spec.layer is None else f"blocks.{spec.layer}.{spec.path}" for spec in specs_of(model)}
    for path, _ in nnx.to_flat_state(nnx.state(model)):
        is_adapter = path[0] == "head_lora" or _ADAPTER_ATTRIBUTES & set(path[3:4])
        if _dotted(path) not in known and not is_adapter:
            raise ValueError(f"{_dotted(path)} is no weight of a checkpoint: store it yourself, and remove it to save")


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


class _MergedModel:
    """This rank's part of a model as canonical tensors, with its adapters merged in. The model is not changed."""

    def __init__(self, model: Model) -> None:
        self.model = sharding.own_part(model, model.mesh)
        self.specs = specs_of(model)
        self.packed = any(spec.packed for spec in self.specs)
        self.unmerged: dict[Site, LowRank] = {}  # The adapters of packed experts, since MXFP4 cannot hold the sum.
        self.updates = Updates(model.config)

        with jax.set_mesh(None):
            self._take_off_wrappers()
            _check_nothing_added(self.model)
            for site, adapter in lora.adapters_of(self.model).items():
                if site.per_expert and self.packed:
                    self.unmerged[site] = adapter
                else:
                    self.updates.add_adapter(site, *adapter.arrays(jnp.float32))

    def tensors(self, specs: list[TensorSpec]) -> dict[str, jax.Array]:
        """Return one shard's tensors, by name."""
        layer = specs[0].layer
        with jax.set_mesh(None):
            tensors = {spec.name: variable_for(self.model, spec)[...] for spec in specs}
            if layer is not None:
                experts = in_checkpoint_order(self.model.blocks[layer].moe.expert_arrays)  # Not a kernel's layout.
                for spec in filter(lambda spec: spec.packed, specs):
                    matrix, part = spec.path.removeprefix(EXPERTS_PATH).split(".")
                    tensors[spec.name] = getattr(getattr(experts, matrix), part)
            return {name: self.updates.merged(name, tensor) for name, tensor in tensors.items()}

    def _take_off_wrappers(self) -> None:
        self._unwrap(self.model, "head", "head")
        for layer, block in enumerate(self.model.blocks):
            for owner, name in ((block.attention, "qkv"), (block.attention, "out"), (block.moe, "router")):
                self._unwrap(owner, name, f"layers.{layer}.{name}")

    def _unwrap(self, owner: nnx.Module, attribute: str, tensor: str) -> None:
        # A subclass may compute anything, so it stays, to be refused.
        while type(wrapper := getattr(owner, attribute)) is nnx.LoRA and wrapper.base_module is not None:
            self.updates.add(tensor, Update(wrapper.lora_b[...].T, wrapper.lora_a[...].T))
            setattr(owner, attribute, wrapper.base_module)
