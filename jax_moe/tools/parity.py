"""Compares our model with a trace of `transformers`.

Each layer gets their input and their choice of experts, so an error shows in the layer that makes it and in no other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bridge.tools.oracle import Trace
from jax_moe.engine.fp8_experts import with_activation_dtype
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.sizing import cache_dtype
from jax_moe.model import Model
from jax_moe.model.decode_cache import Cache
from jax_moe.model.layers import Block
from jax_moe.model.transformer import embed, steps_of
from jax_moe.ops.attention.batch import Batch


class Tolerance(NamedTuple):
    error: float  # Of a part's contribution to a token, relative, averaged over the tokens.
    flips: float  # The share of tokens that choose other experts.
    kl: float  # Between the two models' next-token distributions, averaged over the tokens.


TOLERANCES = {
    "float32": Tolerance(error=1e-3, flips=0.02, kl=1e-4),
    "bfloat16": Tolerance(error=0.05, flips=0.25, kl=0.05),
}
_TINY = 1e-30  # In place of a norm of zero.


class PartError(NamedTuple):
    """The error of the embedding, one layer, or the head."""

    name: str
    error: float
    largest_error: float
    flips: float | None = None

    def within(self, tolerance: Tolerance) -> bool:
        return self.error <= tolerance.error and (self.flips or 0) <= tolerance.flips


class LogitsError(NamedTuple):
    """The error of the whole model, on its own routing."""

    largest_error: float
    kl: float
    top_1: float  # The share of positions at which both models' likeliest token is the same.


_run_block = jax.jit(Block.__call__)


def compare_parts(model: Model, tokens: list[int], theirs: Trace) -> Iterator[PartError]:
    ids = jnp.array([tokens])
    batch = Batch.of_rows(len(tokens), jnp.array([len(tokens)]))
    yield _error("embedding", embed(model, ids[0], batch), theirs.hidden[0])

    for layer, (block, step) in enumerate(zip(model.blocks, steps_of(model, batch), strict=True)):
        their_input = theirs.hidden[layer]
        their_output = theirs.hidden[layer + 1]
        _, their_experts = jax.lax.top_k(theirs.router_logits[layer], model.config.top_k)

        x = jnp.asarray(their_input, model.dtype)
        _, _, our_experts = _run_block(block, x, step)
        our_output, _, _ = _run_block(block, x, step, None, their_experts)

        flipped = (np.sort(our_experts) != np.sort(their_experts)).any(axis=1)
        error = _error(f"layer {layer}", our_output, their_output, residual=their_input)
        yield error._replace(flips=flipped.mean())

    last_hidden = model.norm(jnp.asarray(theirs.hidden[-1], model.dtype))
    yield _error("head", model.head(last_hidden, dtype=jnp.float32), theirs.logits)


def _error(name: str, ours: jax.Array, theirs: np.ndarray, residual: np.ndarray | float = 0) -> PartError:
    """Compare two arrays [tokens, width]. The error is relative to what the part adds to `residual`."""
    difference = np.asarray(ours, np.float32) - theirs
    contribution = np.linalg.norm(theirs - residual, axis=1)
    relative = np.linalg.norm(difference, axis=1) / np.maximum(contribution, _TINY)
    return PartError(name, error=float(relative.mean()), largest_error=float(np.abs(difference).max()))


def exact_logits(model: Model, tokens: list[int]) -> jax.Array:
    return model(np.array([tokens]))[0]


def lossy_logits(model: Model, tokens: list[int], options: EngineOptions) -> jax.Array:
    """Return the logits [tokens, vocab] through a cache, as an engine with these lossy options computes them."""
    cache = Cache.empty(model.config, cache_dtype(model, options), 1, len(tokens), device=None)
    (logits,), _ = with_activation_dtype(model, options).step(np.array([tokens]), cache)
    return logits


def compare_logits(our_logits: jax.Array, theirs: Trace) -> LogitsError:
    our_logprobs = jax.nn.log_softmax(our_logits)
    their_logprobs = jax.nn.log_softmax(theirs.logits)

    kl = (jnp.exp(their_logprobs) * (their_logprobs - our_logprobs)).sum(axis=1)
    same_top_1 = our_logits.argmax(axis=1) == theirs.logits.argmax(axis=1)
    return LogitsError(
        largest_error=float(jnp.abs(our_logits - theirs.logits).max()),
        kl=float(kl.mean()),
        top_1=float(same_top_1.mean()),
    )
