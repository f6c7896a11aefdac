"""Our model against a trace of `transformers`.

Each layer gets their input and their choice of experts, so an error shows in the layer that makes it and in no other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bridge.tools.oracle import Trace
from jax_moe.model import Model
from jax_moe.model.layers import Block
from jax_moe.model.transformer import embed, whole_rows


class Tolerance(NamedTuple):
    error: float  # Of a part's contribution to a token, relative, averaged over the tokens.
    flips: float  # The share of tokens that choose other experts.
    kl: float  # Between the two models' next-token distributions, averaged over the tokens.


TOLERANCES = {"float32": Tolerance(1e-3, 0.02, 1e-4), "bfloat16": Tolerance(0.05, 0.25, 0.05)}


class Part(NamedTuple):
    name: str
    error: float
    largest_error: float
    flips: float | None = None

    def within(self, tolerance: Tolerance) -> bool:
        return self.error <= tolerance.error and (self.flips or 0) <= tolerance.flips


class Whole(NamedTuple):
    largest_error: float
    kl: float
    top_1: float


def _part(name: str, ours: jax.Array, theirs: np.ndarray, before: np.ndarray | float = 0) -> Part:
    difference = np.asarray(ours, np.float32) - theirs
    relative = np.linalg.norm(difference, axis=1) / np.maximum(np.linalg.norm(theirs - before, axis=1), 1e-30)
    return Part(name, float(relative.mean()), float(np.abs(difference).max()))


_run_block = jax.jit(Block.__call__)


def parts(model: Model, tokens: list[int], theirs: Trace) -> Iterator[Part]:
    ids = jnp.array([tokens])
    groups = whole_rows(ids, jnp.zeros(1, jnp.int32), jnp.array([len(tokens)]))
    yield _part("embedding", embed(model, ids[0], groups), theirs.hidden[0])
    for layer, block in enumerate(model.blocks):
        before, after = theirs.hidden[layer : layer + 2]
        x, chosen = jnp.asarray(before, model.dtype), jax.lax.top_k(theirs.router_logits[layer], model.config.top_k)[1]
        flips = (np.sort(_run_block(block, x, groups)[2]) != np.sort(chosen)).any(axis=1).mean()
        yield _part(f"layer {layer}", _run_block(block, x, groups, None, chosen)[0], after, before)._replace(
            flips=flips
        )
    last = model.norm(jnp.asarray(theirs.hidden[-1], model.dtype))
    yield _part("head", model.head(last, dtype=jnp.float32), theirs.logits)


def whole(model: Model, tokens: list[int], theirs: Trace) -> Whole:
    ours = model(np.array([tokens]))[0]
    p, q = jax.nn.log_softmax(theirs.logits), jax.nn.log_softmax(ours)
    same = ours.argmax(axis=1) == theirs.logits.argmax(axis=1)
    return Whole(
        float(jnp.abs(ours - theirs.logits).max()), float((jnp.exp(p) * (p - q)).sum(1).mean()), float(same.mean())
    )
