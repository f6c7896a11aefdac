"""Checks of what users pass to the model. Under `jit` only shapes and dtypes can be checked."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_moe.config import ModelConfig


class Rows(NamedTuple):
    """The checked arguments of `Model.logprobs`."""

    tokens: jax.Array
    lengths: jax.Array
    expert_ids: jax.Array | None
    segment_ids: jax.Array | None
    temperatures: jax.Array | None
    targets: jax.Array | None


def rows(
    config: ModelConfig,
    tokens: ArrayLike,
    lengths: ArrayLike | None,
    expert_ids: ArrayLike | None,
    segment_ids: ArrayLike | None,
    temperature: ArrayLike,
    targets: ArrayLike | None,
) -> Rows:
    tokens, lengths = tokens_and_lengths(config, tokens, lengths)
    segment_ids = segments(segment_ids, tokens)
    if expert_ids is not None:
        expert_ids = _routing(config, expert_ids, tokens, lengths, segment_ids)
    if targets is not None:
        targets = _targets(config, targets, tokens, lengths, segment_ids)
    return Rows(tokens, lengths, expert_ids, segment_ids, _temperatures(temperature, tokens), targets)


def tokens_and_lengths(
    config: ModelConfig, tokens: ArrayLike, lengths: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Return `tokens` [batch, time] and `lengths` [batch], both as int32.

    Under `jit`, a row whose length is out of range becomes a full row of invalid ids, which give NaN.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.size == 0 or not _is_integer(tokens):
        raise ValueError(f"tokens must be integers [batch, time], not {_describe(tokens)}")
    batch, time = tokens.shape
    if time > config.context_length:
        raise ValueError(f"{time} tokens are more than the context length of {config.context_length}")

    has_lengths = lengths is not None
    lengths = jnp.full(batch, time) if lengths is None else jnp.asarray(lengths)
    if lengths.shape != (batch,) or not _is_integer(lengths):
        raise ValueError(f"lengths must be {batch} integers, not {_describe(lengths)}")

    if is_concrete(tokens, lengths):
        on_host = np.asarray(lengths)
        if on_host.min() < 0 or on_host.max() > time:
            raise ValueError(f"lengths must be from 0 to {time}, not {on_host.tolist()}")
        _check_in_vocabulary(config, "token", np.asarray(tokens)[np.arange(time) < on_host[:, None]])
        return tokens.astype(jnp.int32), lengths.astype(jnp.int32)

    tokens, lengths = tokens.astype(jnp.int32), lengths.astype(jnp.int32)
    if not has_lengths:
        return tokens, lengths
    fits = (lengths >= 0) & (lengths <= time)
    return jnp.where(fits[:, None], tokens, -1), jnp.where(fits, lengths, time)


def _check_in_vocabulary(config: ModelConfig, kind: str, ids: np.ndarray) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise ValueError(f"{kind} id {outside[0]} is outside the vocabulary of {config.vocab_size}")


def segments(segment_ids: ArrayLike | None, tokens: jax.Array) -> jax.Array | None:
    if segment_ids is None:
        return None
    segment_ids = jnp.asarray(segment_ids)
    if segment_ids.shape != tokens.shape or not _is_integer(segment_ids):
        raise ValueError(f"segment_ids must be integers {list(tokens.shape)}, not {_describe(segment_ids)}")
    return segment_ids


def _temperatures(temperature: ArrayLike, tokens: jax.Array) -> jax.Array | None:
    """Return each row's temperature in float32, or None if it changes nothing."""
    if isinstance(temperature, int | float):  # Under `jit` too, this is still a number.
        _check_positive(np.float32(temperature))
        if temperature == 1:
            return None

    temperature = jnp.asarray(temperature, jnp.float32)
    if temperature.shape not in ((), (len(tokens),)):
        raise ValueError(f"temperature must be one number or {len(tokens)}, not {_describe(temperature)}")
    if is_concrete(temperature):
        _check_positive(np.asarray(temperature))
    is_valid = (temperature > 0) & jnp.isfinite(temperature)
    return jnp.broadcast_to(jnp.where(is_valid, temperature, jnp.nan), len(tokens))


def _check_positive(temperature: np.ndarray | np.float32) -> None:
    if not np.all((temperature > 0) & np.isfinite(temperature)):
        raise ValueError(f"temperature must be finite and above 0, not {temperature}")


def _routing(
    config: ModelConfig, expert_ids: ArrayLike, tokens: jax.Array, lengths: jax.Array, segment_ids: jax.Array | None
) -> jax.Array:
    """Return `expert_ids` as int32 [batch, time - 1, layers, top_k]."""
    expert_ids = jnp.asarray(expert_ids)
    batch, time = tokens.shape
    shape = (batch, time - 1, config.num_layers, config.top_k)
    if expert_ids.ndim == len(shape) and expert_ids.shape[1] == time:  # The last token's routing scores nothing.
        expert_ids = expert_ids[:, :-1]
    if expert_ids.shape != shape or not _is_integer(expert_ids):
        raise ValueError(f"expert_ids must be integers {list(shape)}, not {_describe(expert_ids)}")

    if is_concrete(expert_ids, lengths, segment_ids):
        used = _at_scored_positions(expert_ids, lengths, segment_ids)
        if used.size and not 0 <= used.min() <= used.max() < config.num_experts:
            raise ValueError(f"expert_ids must be from 0 to {config.num_experts - 1}, except in padding")
    return expert_ids.astype(jnp.int32)


def _targets(
    config: ModelConfig, targets: ArrayLike, tokens: jax.Array, lengths: jax.Array, segment_ids: jax.Array | None
) -> jax.Array:
    """Return `targets` as int32 [batch, time - 1] or [batch, time - 1, k]."""
    targets = jnp.asarray(targets)
    batch, scored = len(tokens), tokens.shape[1] - 1
    if targets.shape[:2] != (batch, scored) or targets.ndim > 3 or 0 in targets.shape[2:] or not _is_integer(targets):
        raise ValueError(
            f"targets must be integers [{batch}, {scored}] or [{batch}, {scored}, k], not {_describe(targets)}"
        )

    if is_concrete(targets, lengths, segment_ids):
        _check_in_vocabulary(config, "target", _at_scored_positions(targets, lengths, segment_ids))
    return targets.astype(jnp.int32)


def _at_scored_positions(values: jax.Array, lengths: jax.Array, segment_ids: jax.Array | None) -> np.ndarray:
    """Return those of `values` [batch, time - 1, ...] whose token has a next one in its own example."""
    is_scored = np.arange(values.shape[1]) + 1 < np.asarray(lengths)[:, None]
    if segment_ids is not None:
        is_scored &= np.diff(segment_ids) == 0
    return np.asarray(values)[is_scored]


def is_concrete(*arrays: jax.Array | None) -> bool:
    """Return whether this process can read all the values now."""
    given = [array for array in arrays if array is not None]
    return all(not isinstance(array, jax.core.Tracer) and array.is_fully_addressable for array in given)


def _is_integer(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def _describe(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
