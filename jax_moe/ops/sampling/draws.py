"""Choosing tokens on the device. Every row has its own settings."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.ops.sampling import edits, filters, logprobs
from jax_moe.ops.sampling.edits import Edits
from jax_moe.ops.sampling.filters import Filters
from jax_moe.sampling_params import GREEDY_BELOW, SamplerTier


class SamplingArrays(NamedTuple):
    options: Mapping[str, jax.Array]  # [rows] for each of `sampling_params.DEVICE_PARAMETERS`.
    seed: jax.Array  # uint32 [rows, 2]
    position: jax.Array  # [rows]: with the seed, all that a draw depends on.
    edits: Edits | None = None  # For the full tier.


def sample(
    logits: jax.Array, arrays: SamplingArrays, tier: SamplerTier, own_noise: jax.Array | None = None
) -> jax.Array:
    """Return a token for each row of `logits` [rows, vocab]. A caller that already has the `noise` passes it."""
    logits = _edited(logits, arrays)
    if tier == SamplerTier.GREEDY:
        return jnp.argmax(logits, axis=-1)
    logits = logits / temperatures(arrays)[:, None]

    # The largest logit after Gumbel noise is a draw from the softmax.
    noisy = logits + (noise(arrays, logits.shape[1]) if own_noise is None else own_noise)
    if tier == SamplerTier.PLAIN:
        return jnp.argmax(noisy, axis=-1)
    return filters.draw(logits, noisy, _filters(arrays))


def processed(logits: jax.Array, arrays: SamplingArrays, tier: SamplerTier, token_ids: jax.Array) -> jax.Array:
    """The logits from which `sample` drew `token_ids`: minus infinity for the tokens that it could not draw."""
    logits = _edited(logits, arrays)
    if tier > SamplerTier.GREEDY:
        logits = logprobs.tempered(logits, temperatures(arrays))
    if tier < SamplerTier.FILTERED:
        return logits

    # Sums round, so a token at the very edge of top-p may have been drawn although the floor is above it.
    drawn = jnp.take_along_axis(logits, token_ids[:, None], axis=1)
    floor = jnp.minimum(filters.floor(logits, _filters(arrays)), drawn)
    return jnp.where(logits < floor, -jnp.inf, logits)


def _is_greedy(arrays: SamplingArrays) -> jax.Array:
    return arrays.options["temperature"] < GREEDY_BELOW


def _edited(logits: jax.Array, arrays: SamplingArrays) -> jax.Array:
    return logits if arrays.edits is None else edits.apply(logits, arrays.edits, arrays.options)


def temperatures(arrays: SamplingArrays) -> jax.Array:
    """Return what each row's logits are divided by."""
    return jnp.where(_is_greedy(arrays), 1, arrays.options["temperature"])


def _filters(arrays: SamplingArrays) -> Filters:
    """No filter changes the likeliest token, so greedy rows, and padding, need not keep the others waiting."""
    greedy = _is_greedy(arrays)
    return Filters(
        min_p=jnp.where(greedy, 0, arrays.options["min_p"]),
        top_k=jnp.where(greedy, 0, arrays.options["top_k"]),
        top_p=jnp.where(greedy, 1, arrays.options["top_p"]),
    )


def keys(arrays: SamplingArrays) -> jax.Array:
    """[rows]: the random key of each draw."""
    return jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(arrays.seed, impl="threefry2x32"), arrays.position)


def noise(arrays: SamplingArrays, vocab: int) -> jax.Array:
    """Return [rows, vocab]: what is added to the logits after the temperature. Greedy rows get zeros."""
    return jnp.where(_is_greedy(arrays)[:, None], 0, _gumbel_noise(arrays, vocab))


def _gumbel_noise(arrays: SamplingArrays, vocab: int) -> jax.Array:
    return jax.vmap(lambda key: jax.random.gumbel(key, (vocab,), jnp.float32))(keys(arrays))
