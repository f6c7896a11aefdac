"""Decode in a loop of the user's own, over `model.step`."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_moe.model import Model
from jax_moe.model.transformer import Cache
from jax_moe.tools.bench.cases import Case
from jax_moe.tools.bench.rows import OwnLoopRow

_WARM_STEPS = 8


def row(model: Model, case: Case) -> OwnLoopRow:
    """With the model flattened once, and then with Flax flattening it for every call, as when it is the argument."""
    weights, tree = jax.tree.flatten(model)

    @functools.partial(jax.jit, donate_argnames=("tokens", "cache"))
    def step(weights: list[jax.Array], tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        logits, cache = jax.tree.unflatten(tree, weights).step(tokens, cache)
        return logits[:, -1].argmax(-1, keepdims=True), cache

    def speed(get_weights: Callable[[], list[jax.Array]]) -> int:
        tokens = jnp.ones((case.requests, 1), jnp.int32)
        cache = model.init_cache(case.requests, case.prompt + case.new_tokens + _WARM_STEPS)
        # The time does not depend on what the cache holds.
        cache = dataclasses.replace(cache, lengths=cache.lengths + case.prompt)

        for count in (_WARM_STEPS, case.new_tokens):
            start = time.perf_counter()
            for _ in range(count):
                tokens, cache = step(get_weights(), tokens, cache)
            tokens.block_until_ready()
        return round(case.requests * case.new_tokens / (time.perf_counter() - start))

    return OwnLoopRow(
        case="own-loop",
        tok_per_s=speed(lambda: weights),
        flattening_each_step=speed(lambda: jax.tree.leaves(model)),
    )
