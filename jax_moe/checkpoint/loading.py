"""From a checkpoint to a model on the device."""

import dataclasses
import functools
import hashlib
import logging
import math
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from bridge.exchange import choose_exchange, meshes
from bridge.experts import MoeBackend
from bridge.kernels import resolve_backend
from jax_moe.checkpoint import parameters
from jax_moe.checkpoint.builder import ModelBuilder
from jax_moe.checkpoint.canonical import tensor_specs
from jax_moe.checkpoint.checksum import checksum
from jax_moe.checkpoint.formats.peft import AdapterWeights
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.weights import CheckpointWeights
from jax_moe.config import ModelConfig
from jax_moe.distributed import memory
from jax_moe.distributed.ranks import Ranks, group_of, ranks_of
from jax_moe.model import Model, lora, sharding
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
    """Do what `load` does, for a checkpoint that is open already."""
    memory.share_device()
    config = checkpoint.config
    ranks = ranks_of(mesh)
    group = group_of(mesh)

    with ranks.synchronized():
        backend = resolve_backend(backend)
        dtype = compute_dtype(dtype)
        kernels = kernels_for(batch_invariant, dtype, config.head_dim, backend)
        meshes.check_experts_divide(config.num_experts, group.size)
        adapter = checkpoint.adapter_weights()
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
            _check_same_weights(ranks, weights, dtype)

        with ranks.synchronized():
            token_exchange = choose_exchange(exchange, mesh, experts_per_rank, config.hidden_size, dtype.name)
            builder = ModelBuilder(
                checkpoint, weights, dtype, MoeBackend(backend, token_exchange), own_experts, dequantize
            )
            model = builder.model(kernels, model_mesh, show_progress=ranks.rank == 0)
            model.base = dataclasses.replace(model.base, checksums=parameters.checksums(model))
            adapter = adapter.without_unchanged_head(functools.partial(parameters.is_loaded_head, config, model.base))
            parameters.replace(model, adapter.replacements(config, checkpoint.architecture.ties_embeddings))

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
    """Return the bytes of weights that each rank holds, in an expert group of `ranks`."""
    total = 0
    for spec in tensor_specs(config, packed):
        size = math.prod(spec.shape) * (1 if spec.packed else dtype.itemsize)
        total += size // ranks if spec.per_expert else size
    return total


def _usable_weights(
    checkpoint: Checkpoint, dtype: jnp.dtype, backend: str, ranks: int, dequantize: bool
) -> CheckpointWeights:
    # A model that does not fit even in MXFP4 is refused before it is downloaded.
    memory.check_fits(checkpoint.name, weight_bytes(checkpoint.config, dtype, packed=not dequantize, ranks=ranks))

    weights = checkpoint.weights()
    packed = weights.packed and not dequantize
    memory.check_fits(checkpoint.name, weight_bytes(checkpoint.config, dtype, packed, ranks))
    if backend == "ogs" and dtype != jnp.bfloat16 and packed:
        raise ValueError(f"the ogs backend runs MXFP4 experts in bfloat16 only: for {dtype}, choose the torch backend")
    return weights


def _digest_of(adapter: AdapterWeights) -> str:
    digest = hashlib.sha256()
    adapter.add_to(digest)
    return digest.hexdigest()[:16]


def _check_same_weights(ranks: Ranks, weights: CheckpointWeights, dtype: jnp.dtype) -> None:
    """Compare every tensor, unless all ranks read the very same files.

    The ranks that share one copy of the files divide the reading among them.
    """
    copies = ranks.all_gather(weights.files_identity())
    if all(copy == copies[0] for copy in copies):
        return

    readers = [rank for rank, copy in enumerate(copies) if copy == copies[ranks.rank]]
    share = weights.specs[readers.index(ranks.rank) :: len(readers)]
    with ranks.synchronized():
        own = {spec.name: checksum(weights.for_model(spec, dtype)) for spec in share}

    gathered = ranks.all_gather(own)
    sums = {name: value for rank in readers for name, value in gathered[rank].items()}
    ranks.check_same("another model", {f"checksum of {spec.name}": sums[spec.name] for spec in weights.specs})
