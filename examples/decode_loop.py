"""A greedy decode loop of your own: python examples/decode_loop.py MODEL"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp

import jax_moe

model = jax_moe.load(sys.argv[1])
weights, tree = jax.tree.flatten(model)  # Once: Flax takes longer to flatten the model than a GPU takes for a step.


# The weights are an argument, so that they are not compiled in. Donating the cache updates it in place.
@functools.partial(jax.jit, donate_argnums=2)
def next_tokens(weights: Any, tokens: jax.Array, cache: Any, lengths: jax.Array) -> tuple[jax.Array, Any]:
    logits, cache = tree.unflatten(weights).step(tokens, cache, lengths)
    return logits[jnp.arange(len(tokens)), lengths - 1].argmax(-1, keepdims=True), cache


tokens, lengths = jnp.array([[11, 22, 33, 44], [55, 66, 0, 0]]), jnp.array([4, 2])
cache, generated = model.init_cache(batch=2, max_length=32), []
for _ in range(8):
    tokens, cache = next_tokens(weights, tokens, cache, lengths)
    lengths = jnp.ones_like(lengths)
    generated.append(tokens.tolist())
print([[step[row][0] for step in generated] for row in range(2)])
