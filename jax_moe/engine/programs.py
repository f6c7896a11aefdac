"""`steps` as the compiled programs that the runner launches: what is static, what is donated, and XLA's options."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe.engine import batch, steps
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.steps import Hidden, Mode, Sampled, SlotState
from jax_moe.ops.sampling import TokenLogprobs

SINGLE_DECODE = Bucket(1, 0)
# A decode step has many tiny kernels: let independent ones run at once, and add none to sum up a split product.
_FOR_DECODE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT", "xla_gpu_experimental_force_split_k": 1}


@functools.partial(jax.jit, donate_argnums=0)
def overwrite(buffer: jax.Array, values: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(buffer, values, (0,))


# The model comes as flat leaves, which `jit` dispatches many times faster than a module. An argument named `_` only
# lends its memory to the result.
def _forward(
    tree: Any, limits: Limits, bucket: Bucket, weights: Any, device_batch: Any, last: Any, pools: Any, _: Any
) -> Any:
    return steps.forward(tree.unflatten(weights), batch.unpack(device_batch, bucket, limits), last, pools)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=(5, 7, 8), keep_unused=True)
def sample(
    static: Any,
    limits: Limits,
    bucket: Bucket,
    mode: Mode,
    head: Any,
    device_batch: Any,
    hidden: Any,
    slots: SlotState,
    _: Any,
) -> Any:
    config, tree = static
    results = steps.sample(
        config, tree.unflatten(head), batch.unpack(device_batch, bucket, limits), hidden, slots, mode
    )
    return batch.advance(device_batch, bucket), *results


@functools.partial(jax.jit, static_argnums=0)
def score_chunks(tree: Any, head: Any, hidden: Hidden, targets: jax.Array) -> TokenLogprobs:
    return steps.score_chunks(tree.unflatten(head), hidden, targets)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4, compiler_options=_FOR_DECODE)
def burst(tree: Any, limits: Limits, mode: Mode, weights: Any, state: Any) -> Any:
    """Several steps of a lone request in one launch: a step takes the device less time than it takes the host."""
    model = tree.unflatten(weights)

    def step(index: jax.Array, state: Any) -> Any:
        device_batch, last, pools, results = state
        rows = batch.unpack(device_batch, SINGLE_DECODE, limits)
        hidden, pools = steps.forward(model, rows, last, pools)
        sampled, slots = steps.sample(model.config, model.head, rows, hidden, SlotState(last, None), mode)
        # An update in place would be a copy on another stream.
        results = jax.tree.map(
            lambda old, new: jnp.where(jax.lax.broadcasted_iota(int, old.shape, 0) == index, new, old), results, sampled
        )
        return batch.advance(device_batch, SINGLE_DECODE), slots.last_tokens, pools, results

    return jax.lax.fori_loop(0, limits.burst, step, state)


@functools.partial(jax.jit, donate_argnums=1, keep_unused=True)
def copy(sampled: Sampled, _: Sampled) -> Sampled:
    return jax.tree.map(jnp.copy, sampled)


@functools.cache
def forward(decoding: bool, eager: bool) -> Any:
    """An eager step runs the same kernels as a captured one, so that it rounds alike."""
    options = (_FOR_DECODE if decoding else {}) | ({"xla_gpu_enable_command_buffer": ""} if eager else {})
    return jax.jit(
        _forward, static_argnums=(0, 1, 2), donate_argnums=(6, 7), keep_unused=True, compiler_options=options or None
    )
