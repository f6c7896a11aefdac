"""What users call: logits, logprobs, and the steps of their own decode loop. Each call checks its arguments."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_moe.model import checks, scoring, sharding
from jax_moe.model.decode_cache import Cache
from jax_moe.model.scoring import Extras, Scores
from jax_moe.model.transformer import Transformer, forward
from jax_moe.ops.attention.batch import Batch

Result = TypeVar("Result")


class Model(Transformer):
    """The model that `jax_moe.load` returns.

    It is a pytree: pass it to `jit` as an argument, or its weights become constants.
    """

    def __call__(
        self, tokens: ArrayLike, lengths: ArrayLike | None = None, *, segment_ids: ArrayLike | None = None
    ) -> jax.Array:
        """Return float32 logits [batch, time, vocab] for `tokens` [batch, time], which are padded on the right.

        With `segment_ids` [batch, time], each run of equal ids is an example that sees no other.
        """
        tokens, lengths = checks.tokens_and_lengths(self.config, tokens, lengths)
        return _on_each_rank(_logits, self.without_base(), tokens, lengths, checks.segments(segment_ids, tokens))

    def logprobs(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        targets: ArrayLike | None = None,
    ) -> jax.Array:
        """Return the log-probability [batch, time - 1] of each token after the first.

        It is zero for padding, and for a token that begins another example.

        Args:
            expert_ids: [batch, time - 1, layers, top_k]: a routing to replay, such as generation's `routed_experts`.
            segment_ids: [batch, time]: each run of equal ids is an example that sees no other.
            temperature: Divides the logits. It is one number, or one for each row.
            targets: [batch, time - 1] or [batch, time - 1, k]: the ids to score at each position, in place of the token
                that follows it. The result has their shape.
        """
        rows = checks.rows(self.config, tokens, lengths, expert_ids, segment_ids, temperature, targets)
        return scoring.score(self.without_base(), rows, Extras()).logprobs

    def score(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        targets: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_router_logits: bool = False,
    ) -> Scores:
        """Return `logprobs` and each position's entropy, and on request the hidden states and the routers' logits."""
        rows = checks.rows(self.config, tokens, lengths, expert_ids, segment_ids, temperature, targets)
        extras = Extras(entropy=True, hidden_states=output_hidden_states, router_logits=output_router_logits)
        return scoring.score(self.without_base(), rows, extras)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """Return an empty cache for `step`, which holds `batch` sequences of up to `max_length` tokens."""
        if batch < 1 or not 1 <= max_length <= self.config.context_length:
            raise ValueError(
                f"a cache needs a batch of at least 1 and a max_length from 1 to {self.config.context_length}, "
                f"not {batch} and {max_length}"
            )
        return Cache.empty(self.config, self.dtype, batch, max_length, sharding.for_batch(batch, self.mesh))

    def step(self, tokens: ArrayLike, cache: Cache, lengths: ArrayLike | None = None) -> tuple[jax.Array, Cache]:
        """Append the first `lengths` of `tokens` [batch, time] to the cache. Return their logits and the new cache.

        Past the cache's `max_length` this raises; under `jit`, where it cannot, the logits are NaN.
        """
        tokens, lengths = checks.tokens_and_lengths(self.config, tokens, lengths)
        if len(tokens) != len(cache.lengths):
            raise ValueError(f"the cache is for a batch of {len(cache.lengths)}, not {len(tokens)}")
        if checks.is_concrete(cache.lengths, lengths) and np.max(np.add(cache.lengths, lengths)) > cache.max_length:
            raise ValueError(f"the cache is full: its max_length is {cache.max_length}")
        return _on_each_rank(_step, self.without_base(), tokens, lengths, cache)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "qwix_path":  # Qwix sets this on every module. It would then find no layer, and not say so.
            raise TypeError("Qwix cannot adapt or quantise this model's layers: for LoRA, use jax_moe.add_lora")
        super().__setattr__(name, value)


@functools.partial(jax.jit, static_argnums=0)
def _on_each_rank(function: Callable[..., Result], model: Model, *batch: jax.Array | Cache | None) -> Result:
    return sharding.on_each_rank(function, model.mesh, model, *batch)


def _logits(model: Model, tokens: jax.Array, lengths: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    time = tokens.shape[1]
    if segment_ids is None:
        batch = Batch.of_rows(time, lengths)
    else:
        batch = Batch.of_examples(segment_ids, jnp.arange(time) < lengths[:, None])

    hidden = forward(model, tokens.reshape(-1), batch).hidden
    return model.adapted_head(hidden).reshape(*tokens.shape, -1)


def _step(model: Model, tokens: jax.Array, lengths: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    count = jnp.minimum(lengths, cache.max_length - cache.lengths)
    batch, kv_cache = cache.begin_step(model.config, tokens.shape[1], count)
    output = forward(model, tokens.reshape(-1), batch, kv_cache)
    assert output.cache is not None

    overflows = count < lengths
    hidden = jnp.where(overflows[:, None, None], jnp.nan, output.hidden.reshape(*tokens.shape, -1))
    return model.adapted_head.for_decoding(hidden), cache.end_step(model.config, batch, output.cache)
