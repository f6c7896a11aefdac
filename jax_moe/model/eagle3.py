"""An EAGLE-3 draft head: one Llama layer, which guesses a model's next tokens from states inside that model.

At position p it reads a state for p and the token at p + 1, and predicts the token at p + 2. The state is at first the
model's own. For each further draft, it is the one that the head has just put out.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_moe.config import ModelConfig
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.ops import attention, dense
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.step import AttentionStep


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    layer: ModelConfig  # As a model of one layer with one expert.
    draft_vocab: int
    taps: tuple[int, ...]  # Each counts the model's blocks before a state that it reads. So 0 is the embedding.
    tap_norm: Literal["together", "each"] | None
    norm_before_residual: bool
    norm_output: bool  # Whether the next draft gets the state after the last norm.


class Eagle3Weights(NamedTuple):
    embedding: nnx.Param
    tap_norms: tuple[RMSNorm, ...]  # None at all, one for all taps together, or one for each.
    fc: Linear
    token_norm: RMSNorm
    state_norm: RMSNorm
    q: Linear
    kv: Linear
    out: Linear
    mlp_norm: RMSNorm
    gate_up: Linear
    down: Linear
    norm: RMSNorm
    head: Linear
    token_ids: nnx.Variable  # [draft vocabulary]: the model's id for each of the head's outputs.


def _project(x: jax.Array, layer: Linear) -> jax.Array:
    return dense.logits(x, layer.arrays).astype(x.dtype)  # Which has a kernel for one token and no bias.


class Eagle3Head(nnx.Module):
    """The draft head's layer. States are [tokens, hidden] throughout."""

    def __init__(self, config: Eagle3Config, weights: Eagle3Weights) -> None:
        self.config = config
        self.weights = nnx.data(weights)

    @property
    def dtype(self) -> jnp.dtype:
        return self.weights.embedding.dtype

    def first_states(self, residuals: Sequence[jax.Array]) -> jax.Array:
        """Return the head's first states, from the model's states before each block and after the last."""
        taps = jnp.concatenate([residuals[tap] for tap in self.config.taps], axis=-1)
        if norms := self.weights.tap_norms:
            parts = jnp.split(taps, len(norms), axis=-1)
            taps = jnp.concatenate([norm(part) for norm, part in zip(norms, parts, strict=True)], axis=-1)
        return _project(taps, self.weights.fc)

    def __call__(
        self, states: jax.Array, following: jax.Array, batch: Batch, pool: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Return the next states, for `states` and the token after each, and the pool with their keys and values."""
        weights = self.weights
        normed, inputs = self._inputs(states, following, batch)
        qkv = jnp.concatenate([_project(inputs, weights.q), _project(inputs, weights.kv)], axis=-1)
        no_sinks = jnp.full(self.config.layer.num_heads, attention.NO_SINK, jnp.float32)
        heads, pool = attention.attend(qkv, no_sinks, pool, self._step(batch, pool))
        x = (normed if self.config.norm_before_residual else states) + _project(heads, weights.out)

        gate, up = jnp.split(_project(weights.mlp_norm(x), weights.gate_up), 2, axis=-1)
        x += _project(jax.nn.silu(gate) * up, weights.down)
        return weights.norm(x) if self.config.norm_output else x, pool

    def remember(self, states: jax.Array, following: jax.Array, batch: Batch, pool: jax.Array) -> jax.Array:
        """Return the pool that a call would, and compute nothing else."""
        _, inputs = self._inputs(states, following, batch)
        step = self._step(batch, pool)
        return step.backend.store(_project(inputs, self.weights.kv), pool, step)[1]

    def logits(self, states: jax.Array) -> jax.Array:
        """Return logits over the draft vocabulary, for states that the head has put out."""
        return dense.logits(states if self.config.norm_output else self.weights.norm(states), self.weights.head.arrays)

    def likeliest(self, states: jax.Array) -> jax.Array:
        """Return each state's likeliest token, as an id of the model's vocabulary."""
        return self.weights.token_ids[...][jnp.argmax(self.logits(states), axis=-1)]

    def _inputs(self, states: jax.Array, following: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Return the normed states, and the input of attention."""
        weights = self.weights
        embedded = weights.embedding[...][jnp.where(batch.valid, following, 0)]
        normed = weights.state_norm(states)
        return normed, jnp.concatenate([weights.token_norm(embedded), normed], axis=-1)

    def _step(self, batch: Batch, pool: jax.Array | None) -> AttentionStep:
        layer = self.config.layer
        if batch.pages:  # Its pages are those of full attention, even if it has a window.
            batch = dataclasses.replace(batch, pages=batch.pages._replace(window=batch.pages.full))
        backend = attention.backend_for(self.dtype, layer.head_dim)
        return attention.prepare(backend, layer, layer.windows[0], batch, pool)
