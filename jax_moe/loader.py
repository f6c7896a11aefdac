"""From a checkpoint to a model on the device."""

import logging
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

import bridge
from bridge.backend import resolve
from jax_moe import memory
from jax_moe.checkpoint import Checkpoint, Weights
from jax_moe.config import ModelConfig
from jax_moe.layers import Attention, Block, Linear, MoE, RMSNorm
from jax_moe.model import Model

logger = logging.getLogger(__name__)


def load(
    source: str | os.PathLike[str], dtype: DTypeLike | None = None, backend: str = "auto", mesh: Mesh | None = None
) -> Model:
    """Load GPT-OSS or Granite MoE as a Flax NNX module.

    Args:
        source: A folder, or a Hugging Face hub id.
        dtype: bfloat16 or float32. The default is the fast one: bfloat16 on a GPU, float32 on a CPU. MXFP4 experts
            stay packed in either.
        backend: What runs the experts: "ogs" (`matmul_ogs`), "torch", or "auto" for the device's default.
        mesh: None, or a mesh of one device.
    """
    if mesh is not None and mesh.size > 1:
        raise ValueError("a model runs on one device only: pass mesh=None")
    return build(Checkpoint(source), dtype, backend)


def _compute_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    if dtype is None or (isinstance(dtype, str) and dtype == "auto"):
        dtype = "bfloat16" if jax.default_backend() == "gpu" else "float32"
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("bfloat16", "float32"):
        raise ValueError(f"dtype must be bfloat16 or float32, not {name}")
    return jnp.dtype(name)


def build(checkpoint: Checkpoint, dtype: DTypeLike | None, backend: str) -> Model:
    memory.share_device()
    config, backend, dtype = checkpoint.config, resolve(backend), _compute_dtype(dtype)
    weights = checkpoint.weights(dtype)
    if backend == "ogs" and dtype != jnp.bfloat16 and "layers.0.experts.down_blocks" in weights:
        raise ValueError(f"the ogs backend runs MXFP4 experts in bfloat16 only: for {dtype}, choose the torch backend")
    if checkpoint.seeded:
        logger.warning("%s has seeded weights: it measures speed, and its output means nothing", checkpoint.name)

    with tqdm(total=len(weights), desc=f"Loading ({dtype}, {backend} backend)", unit="tensor", disable=None) as bar:

        def read(name: str) -> jax.Array:
            tensor = weights[name].block_until_ready()
            bar.update()
            return tensor

        return Model(
            config,
            checkpoint.tokenizer,
            embedding=read("embedding"),
            head=Linear(read("head")),
            norm=RMSNorm(read("norm"), config.norm_eps),
            blocks=[_block(config, layer, weights, read, backend) for layer in range(len(config.windows))],
        )


def _block(config: ModelConfig, layer: int, weights: Weights, read: Callable[[str], jax.Array], backend: str) -> Block:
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
        experts = bridge.Experts.mxfp4(**arrays, alpha=alpha, limit=limit, backend=backend)
    window, sinks = config.windows[layer], read(at + "sinks")
    return Block(
        Attention(config, window, norm=norm("attention_norm"), qkv=linear("qkv"), out=linear("out"), sinks=sinks),
        MoE(config.top_k, backend, norm=norm("moe_norm"), router=linear("router"), experts=experts),
    )
