"""Attention over a ragged batch, with RoPE, pages, sinks, a sliding window and grouped heads."""

import functools
import logging
from typing import TYPE_CHECKING, NoReturn, TypeVar

import jax
import jax.numpy as jnp

from bridge.interop import card, on_gpu
from jax_moe.config import ModelConfig
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import Heads
from jax_moe.ops.attention.reference import Reference
from jax_moe.ops.attention.step import NOT_WRITTEN, AttentionStep, Backend
from jax_moe.ops.rope import rotation

if TYPE_CHECKING:
    from jax_moe.ops.launch import Launcher

logger = logging.getLogger(__name__)
Tree = TypeVar("Tree")

NO_SINK = -1e30  # The logit of a sink that takes no weight.
_KERNEL_HEAD_SIZES = (16, 32, 64, 128)
_OLDEST_JAX = (0, 11)  # It first gave Triton's kernels descriptors for the copy engine.


def has_kernels(dtype: jnp.dtype, head_dim: int) -> bool:
    return dtype == jnp.bfloat16 and head_dim in _KERNEL_HEAD_SIZES


@functools.cache
def backend_for(dtype: jnp.dtype, head_dim: int) -> Backend:
    if not on_gpu():
        return Reference()
    if not has_kernels(dtype, head_dim):
        logger.warning(
            "Attention runs in plain JAX, which is slow: its kernels take bfloat16 heads of %s, not %s heads of %d",
            ", ".join(map(str, _KERNEL_HEAD_SIZES)),
            dtype,
            head_dim,
        )
        return Reference()

    # Imported late, because most machines without a GPU have no Triton.
    from jax_moe.ops.attention.kernels import TritonAttention

    return TritonAttention(launcher())


def launcher() -> "Launcher":
    """Return what launches Triton kernels on this GPU."""
    if jax.__version_info__ < _OLDEST_JAX:
        raise ValueError(f"attention on a GPU needs JAX 0.11, and so Python 3.12, but JAX is {jax.__version__}")

    from jax_moe.ops.launch import Launcher

    major, minor = card().capability
    return Launcher(10 * major + minor)


def prepare(
    backend: Backend,
    config: ModelConfig,
    window: int | None,
    batch: Batch,
    pool: jax.Array | None,
    needed: Batch | None = None,
) -> AttentionStep:
    """Describe a step for the layers with this window. With `needed`, only that batch's queries get a result.

    The step serves every pool that has the shape and dtype of this one.
    """
    page_size = None if pool is None else pool.shape[3]
    index = jnp.arange(batch.tokens, dtype=jnp.int32)
    if page_size:
        index = batch.page_of_tokens(page_size, window) * page_size + batch.positions % page_size
    # If it knew the positions, XLA would compute their sines on the host, with other last bits.
    positions = jax.lax.optimization_barrier(batch.positions)
    return AttentionStep(
        rotation=rotation(config, positions),
        write_index=jnp.where(batch.valid, index, NOT_WRITTEN),
        tiles=backend.tiles(needed or batch, config, window, pool),
        page_table=batch.page_table(window) if page_size else None,
        first_keys=None if page_size else batch.first_keys(window),
        window=window,
        heads=Heads(config.num_kv_heads, config.num_heads // config.num_kv_heads, config.head_dim),
        row_width=batch.row_width,
        backend=backend,
    )


def attend(
    qkv: jax.Array, sinks: jax.Array, pool: jax.Array | None, step: AttentionStep
) -> tuple[jax.Array, jax.Array | None]:
    """Return the heads' results [tokens, queries], and the pool with the step's keys and values.

    The step's keys are written first, and then only the pool is read. So a request can read the pages that another
    fills in the same step.
    """
    if pool is None:
        return step.backend.attend_uncached(qkv, sinks, step), None
    qkv, sinks, pool = _refuse_gradient((qkv, sinks, pool))
    queries, pool = step.backend.store(qkv, pool, step)
    return step.backend.attend_to_pool(queries, pool, sinks, step), pool


@jax.custom_jvp
def _refuse_gradient(arrays: Tree) -> Tree:
    return arrays


@_refuse_gradient.defjvp
def _refuse(primals: object, tangents: object) -> NoReturn:
    raise NotImplementedError("attention over the cache has no gradient: differentiate model() or model.logprobs()")
