"""From a checkpoint to a model on the device."""

import dataclasses
import functools
import hashlib
import logging
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

import bridge
from bridge.exchange import choose_exchange, meshes
from bridge.experts import MoeBackend, dequantized
from bridge.interop import on_gpu
from bridge.kernels import resolve_backend
from jax_moe.checkpoint import parameters
from jax_moe.checkpoint.agreement import check_same_weights
from jax_moe.checkpoint.canonical import EXPERTS_PATH, TensorSpec, tensor_specs
from jax_moe.checkpoint.formats.peft import Contents
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.weights import Weights
from jax_moe.config import ModelConfig
from jax_moe.distributed import memory
from jax_moe.distributed.ranks import group_of, ranks_of
from jax_moe.model import Model, lora, sharding
from jax_moe.model.constant import Constant
from jax_moe.model.layers import Attention, Block, MoE
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.ops.kernels import Kernels
from jax_moe.ops.select import kernels_for

logger = logging.getLogger(__name__)


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: Mesh | None = None,
    *,
    exchange: str = "auto",
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    dequantize: bool = False,
    batch_invariant: bool | None = False,
) -> Model:
    """Load a checkpoint as a Flax NNX module.

    Args:
        source: A folder, a Hugging Face hub id, or a URL such as `gs://bucket/run`. If it holds a PEFT adapter,
            the model is the base that the adapter names, with the adapter on it.
        dtype: bfloat16 or float32. The default is the fast one: bfloat16 on a GPU, float32 on a CPU. MXFP4 experts
            stay packed in either.
        backend: What runs the experts: "ogs" (`matmul_ogs`), "torch", or "auto" for the device's default.
        mesh: From `jax_moe.distributed.initialize`. Each process reads and holds only its share of the experts, and
            the model takes batches that are sharded over the mesh.
        exchange: How tokens move between ranks: "deepep", "all_to_all", or "auto" for DeepEP wherever it applies.
        revision: A branch, tag or commit of a hub model.
        adapter: A PEFT adapter's folder, hub id or URL. It stays unmerged, so that training can go on.
        dequantize: Unpack MXFP4 experts into `dtype`, so that they are parameters and can take a merged adapter.
        batch_invariant: Give a token's logits the same bits in every batch, when sampling as when training. It needs
            bfloat16 on a GPU, and is somewhat slower. None turns it on where it can hold, and logs if it cannot.
    """
    if mesh is not None:
        meshes.check(mesh)
    with ranks_of(mesh).synchronized():
        checkpoint = Checkpoint(source, revision, adapter)
    return build(checkpoint, dtype, backend, mesh, exchange, dequantize, batch_invariant)


def build(
    checkpoint: Checkpoint,
    dtype: DTypeLike | None,
    backend: str,
    mesh: Mesh | None = None,
    exchange: str = "auto",
    dequantize: bool = False,
    batch_invariant: bool | None = False,
) -> Model:
    """`load`, for a checkpoint that is open already."""
    memory.share_device()
    config = checkpoint.config
    ranks = ranks_of(mesh)
    group = group_of(mesh)

    with ranks.synchronized():
        backend = resolve_backend(backend)
        dtype = compute_dtype(dtype)
        kernels = kernels_for(batch_invariant, dtype, config.head_dim, backend)
        meshes.check_experts_divide(config.num_experts, group.size)
        adapter = checkpoint.adapter_contents()
        weights = _usable_weights(checkpoint, dtype, backend, group.size, dequantize)

    if checkpoint.seeded and ranks.rank == 0:
        logger.warning("%s has seeded weights: it measures speed, and its output means nothing", checkpoint.name)

    experts_per_rank = config.num_experts // group.size
    own_experts = range(group.rank * experts_per_rank, (group.rank + 1) * experts_per_rank)
    model_mesh = mesh if ranks.size > 1 else None

    with jax.set_mesh(None):
        if ranks.size > 1:
            choices = {"dtype": dtype.name, "backend": backend, "exchange": exchange, "dequantize": dequantize}
            choices |= {"batch_invariant": kernels.batch_invariant}
            stored = {"MXFP4": weights.packed, "scaling": checkpoint.base.factors, "adapter": _digest_of(adapter)}
            ranks.check_same("another model", dataclasses.asdict(config) | choices | stored)
            check_same_weights(ranks, weights, dtype)

        with ranks.synchronized():
            token_exchange = choose_exchange(exchange, mesh, experts_per_rank, config.hidden_size, dtype.name)
            builder = _ModelBuilder(
                checkpoint, weights, dtype, MoeBackend(backend, token_exchange), own_experts, dequantize
            )
            model = builder.model(kernels, model_mesh, show_progress=ranks.rank == 0)
            model.base = dataclasses.replace(model.base, checksums=parameters.checksums(model))
            adapter = adapter.without_same_head(functools.partial(parameters.is_loaded_head, config, model.base))
            parameters.replace(model, adapter.replacements(config, checkpoint.layout.ties_embeddings))

    if model_mesh is not None:
        model = sharding.join(model, model_mesh)
    for site, low_rank in adapter.low_rank.items():
        lora.attach(model, site, low_rank)
    return model


def compute_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    if dtype is None or (isinstance(dtype, str) and dtype == "auto"):
        dtype = "bfloat16" if jax.default_backend() == "gpu" else "float32"

    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("bfloat16", "float32"):
        raise ValueError(f"dtype must be bfloat16 or float32, not {name}")
    return jnp.dtype(name)


def weight_bytes(config: ModelConfig, dtype: jnp.dtype, packed: bool, ranks: int) -> int:
    """On each rank of a group of `ranks`."""
    total = 0
    for spec in tensor_specs(config, packed):
        size = math.prod(spec.shape) * (1 if spec.packed else dtype.itemsize)
        total += size // ranks if spec.per_expert else size
    return total


def _usable_weights(checkpoint: Checkpoint, dtype: jnp.dtype, backend: str, ranks: int, dequantize: bool) -> Weights:
    # A model that does not fit even in MXFP4 is refused before it is downloaded.
    memory.check_fits(checkpoint.name, weight_bytes(checkpoint.config, dtype, packed=not dequantize, ranks=ranks))

    weights = checkpoint.weights()
    packed = weights.packed and not dequantize
    memory.check_fits(checkpoint.name, weight_bytes(checkpoint.config, dtype, packed, ranks))
    if backend == "ogs" and dtype != jnp.bfloat16 and packed:
        raise ValueError(f"the ogs backend runs MXFP4 experts in bfloat16 only: for {dtype}, choose the torch backend")
    return weights


def _digest_of(adapter: Contents) -> str:
    digest = hashlib.sha256()
    adapter.add_to(digest)
    return digest.hexdigest()[:16]


@functools.partial(jax.jit, donate_argnames="into", keep_unused=True)
def _moved(arrays: list[jax.Array], into: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]


def _with_constant_biases(experts: bridge.Experts, constants: Mapping[str, Constant | None]) -> bridge.Experts:
    for matrix in ("gate_up", "down"):
        if bias := constants[f"{EXPERTS_PATH}{matrix}.bias"]:
            experts = dataclasses.replace(experts, **{matrix: getattr(experts, matrix)._replace(bias=bias)})
    return experts


@dataclasses.dataclass(frozen=True)
class _ModelBuilder:
    """Reads one layer at a time, so that only one is ever held in both the stored layout and the kernel's."""

    checkpoint: Checkpoint
    weights: Weights
    dtype: jnp.dtype
    backend: MoeBackend
    own_experts: range
    dequantize: bool

    def model(self, kernels: Kernels, mesh: Mesh | None, show_progress: bool) -> Model:
        config = self.checkpoint.config
        title = f"Loading ({self.dtype}, {self.backend.kernel} backend)"
        layers = tqdm(range(config.num_layers), title, unit="layer", disable=None if show_progress else True)

        arrays = {spec.path: self._read(spec) for spec in self.weights.specs if spec.layer is None}
        return Model(
            config,
            self.checkpoint.tokenizer,
            mesh,
            base=self.checkpoint.base,
            kernels=kernels,
            embedding=arrays["embedding"],
            head=Linear(arrays["head.weight"]),
            norm=RMSNorm(arrays["norm.scale"], config.norm_eps),
            blocks=self._blocks(layers),
        )

    def _blocks(self, layers: Iterable[int]) -> list[Block]:
        blocks: list[Block] = []
        for layer in layers:
            blocks.append(self._block_like(blocks[0], layer) if blocks and on_gpu() else self._block(layer))
        return blocks

    def _block_like(self, other: Block, layer: int) -> Block:
        """It is moved into memory that is taken before it is read.

        Among the temporaries of reading, the weights would leave gaps that are lost to the KV cache.
        """
        places = [jnp.zeros(array.shape, array.dtype) for array in jax.tree.leaves(other)]
        arrays, tree = jax.tree.flatten(self._block(layer))
        return jax.tree.unflatten(tree, jax.block_until_ready(_moved(arrays, places)))

    def _block(self, layer: int) -> Block:
        config = self.checkpoint.config
        specs = [spec for spec in self.weights.specs if spec.layer == layer]
        constants = {spec.path: self.weights.constant(spec, self.dtype, self.own_experts) for spec in specs}
        arrays: dict[str, Any] = {
            spec.path: constants[spec.path] or self._read(spec) for spec in specs if not spec.per_expert
        }
        experts = self._experts([spec for spec in specs if spec.per_expert])

        attention = Attention(
            config,
            config.windows[layer],
            norm=RMSNorm(arrays["attention.norm.scale"], config.norm_eps),
            qkv=Linear(arrays["attention.qkv.weight"], arrays["attention.qkv.bias"]),
            out=Linear(arrays["attention.out.weight"], arrays["attention.out.bias"]),
            sinks=arrays["attention.sinks"],
        )
        moe = MoE(
            config.top_k,
            self.backend,
            norm=RMSNorm(arrays["moe.norm.scale"], config.norm_eps),
            router=Linear(arrays["moe.router.weight"], arrays["moe.router.bias"]),
            experts=_with_constant_biases(experts, constants),
        )
        return Block(attention, moe)

    def _experts(self, specs: list[TensorSpec]) -> bridge.Experts:
        config = self.checkpoint.config
        arguments: dict[str, Any] = {spec.role.removeprefix("experts."): self._read(spec) for spec in specs}
        arguments |= {"alpha": config.swiglu_alpha, "limit": config.swiglu_limit}

        if not self.weights.packed:
            return bridge.Experts.dense(**arguments)
        if self.dequantize:
            return dequantized(bridge.Experts.mxfp4(**arguments, backend="torch"), self.dtype)
        return bridge.Experts.mxfp4(**arguments, backend=self.backend.kernel)

    def _read(self, spec: TensorSpec) -> jax.Array:
        return self.weights.for_model(spec, self.dtype, self.own_experts).block_until_ready()
