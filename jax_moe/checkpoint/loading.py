"""From a checkpoint to a model on the device."""

import dataclasses
import functools
import logging
import math
import os
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

import bridge
from bridge.exchange import choose_exchange, group
from bridge.experts import MoeBackend
from bridge.kernels import resolve_backend
from jax_moe.checkpoint import canonical
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.weights import Weights
from jax_moe.config import ModelConfig
from jax_moe.distributed import memory
from jax_moe.distributed.ranks import ranks_of
from jax_moe.model import Model, sharding
from jax_moe.model.layers import Attention, Block, Linear, MoE, RMSNorm

logger = logging.getLogger(__name__)


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: Mesh | None = None,
    *,
    exchange: str = "auto",
) -> Model:
    """Load GPT-OSS or Granite MoE as a Flax NNX module.

    Args:
        source: A folder, or a Hugging Face hub id.
        dtype: bfloat16 or float32. The default is the fast one: bfloat16 on a GPU, float32 on a CPU. MXFP4 experts
            stay packed in either.
        backend: What runs the experts: "ogs" (`matmul_ogs`), "torch", or "auto" for the device's default.
        mesh: From `jax_moe.distributed.initialize`. Each process reads and holds only its share of the experts, and
            the model takes batches that are sharded over the mesh.
        exchange: How tokens move between ranks: "deepep", "all_to_all", or "auto" for DeepEP wherever it applies.
    """
    if mesh is not None:
        group.axis_of(mesh)
    with ranks_of(mesh).synchronized():
        checkpoint = Checkpoint(source)
    return build(checkpoint, dtype, backend, mesh, exchange)


def compute_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    if dtype is None or (isinstance(dtype, str) and dtype == "auto"):
        dtype = "bfloat16" if jax.default_backend() == "gpu" else "float32"
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("bfloat16", "float32"):
        raise ValueError(f"dtype must be bfloat16 or float32, not {name}")
    return jnp.dtype(name)


def weight_bytes(config: ModelConfig, dtype: jnp.dtype, packed: bool, ranks: int) -> int:
    """On each rank."""
    return sum(
        math.prod(shape) * (1 if canonical.is_packed(name) else dtype.itemsize) // (ranks if ".experts." in name else 1)
        for name, shape in canonical.shapes(config, packed).items()
    )


def build(
    checkpoint: Checkpoint, dtype: DTypeLike | None, backend: str, mesh: Mesh | None = None, exchange: str = "auto"
) -> Model:
    memory.share_device()
    config, ranks = checkpoint.config, ranks_of(mesh)
    with ranks.synchronized():
        backend, dtype = resolve_backend(backend), compute_dtype(dtype)
        if mesh is not None:
            group.check_divides(config.num_experts, "experts", mesh)
        count = config.num_experts // ranks.size
        # At its smallest before any download, and then as the tensors are.
        memory.check_fits(checkpoint.name, weight_bytes(config, dtype, True, ranks.size))
        weights = checkpoint.weights(dtype, experts=range(ranks.rank * count, (ranks.rank + 1) * count))
        memory.check_fits(checkpoint.name, weight_bytes(config, dtype, weights.packed, ranks.size))
        if backend == "ogs" and dtype != jnp.bfloat16 and weights.packed:
            raise ValueError(
                f"the ogs backend runs MXFP4 experts in bfloat16 only: for {dtype}, choose the torch backend"
            )
    if checkpoint.seeded and ranks.rank == 0:
        logger.warning("%s has seeded weights: it measures speed, and its output means nothing", checkpoint.name)

    with jax.set_mesh(None):
        if ranks.size > 1:
            settings = {"dtype": dtype.name, "backend": backend, "exchange": exchange, "MXFP4": weights.packed}
            ranks.check_same("another model", dataclasses.asdict(config) | settings | {"checksum": _checksum(weights)})
        with ranks.synchronized():
            moe_backend = MoeBackend(backend, choose_exchange(exchange, mesh, count, config.hidden_size, dtype.name))
            model = _read(checkpoint, weights, moe_backend, mesh if ranks.size > 1 else None, quiet=ranks.rank > 0)
    return model if model.mesh is None else sharding.join(model, model.mesh)


def _checksum(weights: Weights) -> int:
    """Of small tensors that every rank holds, and that fine-tuning changes."""
    names = [name for name in weights if name.endswith(("norm", "router", "sinks", "0.out"))]
    return functools.reduce(lambda total, name: zlib.crc32(np.asarray(weights[name]).tobytes(), total), names, 0)


def _read(checkpoint: Checkpoint, weights: Weights, backend: MoeBackend, mesh: Mesh | None, quiet: bool) -> Model:
    config, title = checkpoint.config, f"Loading ({weights.dtype}, {backend.kernel} backend)"
    with tqdm(total=len(weights), desc=title, unit="tensor", disable=quiet or None) as bar:

        def read(name: str) -> jax.Array:
            tensor = weights[name].block_until_ready()
            bar.update()
            return tensor

        return Model(
            config,
            checkpoint.tokenizer,
            mesh,
            embedding=read("embedding"),
            head=Linear(read("head")),
            norm=RMSNorm(read("norm"), config.norm_eps),
            blocks=[_block(config, layer, weights, read, backend) for layer in range(len(config.windows))],
        )


def _block(
    config: ModelConfig, layer: int, weights: Weights, read: Callable[[str], jax.Array], backend: MoeBackend
) -> Block:
    at = f"layers.{layer}."

    def linear(name: str) -> Linear:
        return Linear(read(at + name), read(f"{at}{name}_bias"))

    def norm(name: str) -> RMSNorm:
        return RMSNorm(read(at + name), config.norm_eps)

    arrays = {name.rpartition(".")[2]: read(name) for name in weights if name.startswith(at + "experts.")}
    alpha, limit = config.swiglu_alpha, config.swiglu_limit
    if "down" in arrays:
        experts = bridge.Experts.dense(**arrays, alpha=alpha, limit=limit)
    else:
        experts = bridge.Experts.mxfp4(**arrays, alpha=alpha, limit=limit, backend=backend.kernel)
    window, sinks = config.windows[layer], read(at + "sinks")
    return Block(
        Attention(config, window, norm=norm("attention_norm"), qkv=linear("qkv"), out=linear("out"), sinks=sinks),
        MoE(config.top_k, backend, norm=norm("moe_norm"), router=linear("router"), experts=experts),
    )
