"""Checks an exchange against NumPy. All values are small whole numbers, so even bfloat16 is exact."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge.spec import NO_EXPERT, Routed
from bridge.tools.exchange_probe import FACTORS, ExchangeProbe

_TOKENS = 48
_TOP_K = 4
_LAYERS = 6  # In one program: XLA makes no graph of fewer than five commands.
_ROUNDS = 8
_PADDING_SHARE = 0.1


class Outcome(NamedTuple):
    wrong_rows: int
    rows: int
    is_replayed: bool  # Whether the last round ran no Python.


def run(probe: ExchangeProbe, hidden: int, dtype: DTypeLike, seed: int) -> Outcome:
    """Send rounds of new tokens and routes from the same addresses, so that a graph with stale counts would show."""

    @functools.partial(jax.jit, donate_argnums=0)
    def layers(results: jax.Array, tokens: Routed[jax.Array]) -> jax.Array:
        y = results[0]
        for layer in range(_LAYERS):
            # Only data orders the calls, and every rank must make them in the same order.
            y = probe(Routed(tokens.x[layer] + 0 * jnp.nan_to_num(y), tokens.ids[layer], tokens.gates[layer]))
            results = results.at[layer].set(y)
        return results

    generator = np.random.default_rng(seed)
    experts = probe.experts * probe.exchange.ranks
    on_device = jax.tree.map(jnp.array, _random_tokens(generator, experts, hidden, dtype))
    results = jnp.zeros_like(on_device.x)
    probe.warm_up(jax.tree.map(lambda array: array[0], on_device))

    wrong_rows = 0
    for _ in range(_ROUNDS):
        tokens = _random_tokens(generator, experts, hidden, dtype)
        on_device = jax.block_until_ready(_overwrite(tokens, on_device))
        probe.python_calls = 0
        results = layers(results, on_device)
        wrong_rows += int((np.array(results, np.float64) != _expected(tokens)).any(axis=-1).sum())
    return Outcome(wrong_rows, _ROUNDS * _LAYERS * _TOKENS, is_replayed=not probe.python_calls)


@functools.partial(jax.jit, donate_argnames="into", keep_unused=True)
def _overwrite(values: Routed[np.ndarray], into: Routed[jax.Array]) -> Routed[jax.Array]:
    """Return the values at the addresses of `into`, which is donated."""
    return jax.tree.map(jnp.copy, values)


def _random_tokens(generator: np.random.Generator, experts: int, hidden: int, dtype: DTypeLike) -> Routed[np.ndarray]:
    ids = generator.random((_LAYERS, _TOKENS, experts)).argsort()[..., :_TOP_K]
    ids[generator.random((_LAYERS, _TOKENS)) < _PADDING_SHARE] = NO_EXPERT
    return Routed(
        x=generator.integers(-2, 3, (_LAYERS, _TOKENS, hidden)).astype(dtype),
        ids=ids.astype(np.int32),
        gates=generator.integers(1, 3, ids.shape).astype(np.float32),
    )


def _expected(tokens: Routed[np.ndarray]) -> np.ndarray:
    weights = tokens.gates * (1 + tokens.ids % FACTORS) * (tokens.ids != NO_EXPERT)
    return tokens.x.astype(np.float64) * weights.sum(-1, keepdims=True)
