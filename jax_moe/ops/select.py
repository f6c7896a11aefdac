"""Picks the record of kernels for a model."""

import logging

import jax.numpy as jnp

from bridge.interop import on_gpu
from jax_moe.ops import attention
from jax_moe.ops.kernels import Kernels

logger = logging.getLogger(__name__)


def kernels_for(batch_invariant: bool | None, dtype: jnp.dtype, head_dim: int, backend: str) -> Kernels:
    """Return a model's kernels. A `batch_invariant` of None asks for invariance wherever it can hold."""
    if not isinstance(batch_invariant, bool | None):
        raise ValueError(f"batch_invariant must be True, False or None, not {batch_invariant!r:.80}")
    if batch_invariant is False:
        return Kernels()

    if obstacle := _obstacle_to_invariance(dtype, head_dim, backend):
        if batch_invariant:
            raise ValueError(f"batch_invariant (--batch-invariant) {obstacle}")
        logger.info("The sampler and the trainer can differ in their last bits, since batch_invariant %s", obstacle)
        return Kernels()

    # Imported late, because most machines without a GPU have no Triton.
    from jax_moe.ops.invariant import InvariantKernels

    return InvariantKernels(attention.launcher())


def _obstacle_to_invariance(dtype: jnp.dtype, head_dim: int, backend: str) -> str | None:
    """Say why a model's bits could depend on its batch whatever is asked for, or return None if they need not."""
    if not on_gpu():
        return "needs an NVIDIA GPU: on a CPU, XLA and torch order their sums by the batch's shape"
    if dtype != jnp.bfloat16:
        return f"needs bfloat16, not {dtype}"
    if backend != "ogs":
        return f"needs the ogs backend, not {backend}"
    if not attention.has_kernels(dtype, head_dim):
        return f"needs attention's kernels, which do not take heads of {head_dim}"
    return None
