"""Tinker's built-in losses. Each is a sum over tokens, and its function returns the terms of that sum."""

import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.validation import check_number

Settings = Mapping[str, float]


class Tokens(NamedTuple):
    """What a loss knows of a packed row. Each array is [positions, targets], and is zero for padding."""

    logprobs: jax.Array  # The targets' logprobs under the weights that are trained.
    inputs: Mapping[str, jax.Array]  # The `loss_fn_inputs` of its examples, beside `target_tokens`.
    example_ids: jax.Array  # [positions]

    @property
    def log_ratio(self) -> jax.Array:
        return self.logprobs - self.inputs["logprobs"]

    @property
    def advantages(self) -> jax.Array:
        return self.inputs["advantages"]


def _cross_entropy(tokens: Tokens, settings: Settings) -> jax.Array:
    return -tokens.logprobs * tokens.inputs["weights"]


def _importance_sampling(tokens: Tokens, settings: Settings) -> jax.Array:
    return -jnp.exp(tokens.log_ratio) * tokens.advantages


def _clipped(ratio: jax.Array, settings: Settings) -> jax.Array:
    return jnp.clip(ratio, settings["clip_low_threshold"], settings["clip_high_threshold"])


def _pessimistic(ratio: jax.Array, advantages: jax.Array, settings: Settings) -> jax.Array:
    return -jnp.minimum(ratio * advantages, _clipped(ratio, settings) * advantages)


def _ppo(tokens: Tokens, settings: Settings) -> jax.Array:
    return _pessimistic(jnp.exp(tokens.log_ratio), tokens.advantages, settings)


def _cispo(tokens: Tokens, settings: Settings) -> jax.Array:
    weights = jax.lax.stop_gradient(_clipped(jnp.exp(tokens.log_ratio), settings))
    return -weights * tokens.logprobs * tokens.advantages


def _dro(tokens: Tokens, settings: Settings) -> jax.Array:
    return settings["beta"] / 2 * tokens.log_ratio**2 - tokens.logprobs * tokens.advantages


def _gspo(tokens: Tokens, settings: Settings) -> jax.Array:
    """Clip as PPO does, where a token's ratio has the value of its example's and the gradient of its own logprob."""

    def example_sums(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, tokens.example_ids, len(values))[tokens.example_ids]

    counts = jnp.float32(tokens.inputs["sequence_ratio_mask"] != 0)
    mean_log_ratio = example_sums(tokens.log_ratio * counts) / jnp.maximum(example_sums(counts), 1)
    own_gradient = tokens.logprobs - jax.lax.stop_gradient(tokens.logprobs)
    return _pessimistic(jnp.exp(jax.lax.stop_gradient(mean_log_ratio) + own_gradient), tokens.advantages, settings)


class Loss(NamedTuple):
    per_token: Callable[[Tokens, Settings], jax.Array]
    inputs: tuple[str, ...] = ("logprobs", "advantages")  # Beside `target_tokens`.
    defaults: Mapping[str, float | None] = {}  # None marks a setting that the client must give.
    takes_several_targets: bool = False


def _thresholds(low: float, high: float) -> dict[str, float]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


LOSSES = {
    "cross_entropy": Loss(_cross_entropy, ("weights",), takes_several_targets=True),
    "importance_sampling": Loss(_importance_sampling),
    "ppo": Loss(_ppo, defaults=_thresholds(0.8, 1.2)),
    "cispo": Loss(_cispo, defaults=_thresholds(0, 4)),
    "dro": Loss(_dro, defaults={"beta": None}),
    "gspo": Loss(_gspo, ("logprobs", "advantages", "sequence_ratio_mask"), _thresholds(1 - 3e-4, 1 + 4e-4)),
}
NO_STABLE_REINFORCE = f"stable_reinforce has no public definition: set loss_fn to one of {', '.join(LOSSES)}"


def checked_settings(name: str, given: Mapping[str, float | str]) -> dict[str, float]:
    """Check a request's `loss_fn` and `loss_fn_config`, and return the settings with their defaults."""
    if name == "stable_reinforce":
        raise ValueError(NO_STABLE_REINFORCE)
    if name not in LOSSES:
        raise ValueError(f"loss_fn must be one of {', '.join(LOSSES)}, not {name!r:.80}")

    defaults = LOSSES[name].defaults
    if others := given.keys() - defaults.keys():
        raise ValueError(f"{name} has no setting {min(others)!r:.80}; it has {', '.join(defaults) or 'none'}")

    settings = {}
    for setting, value in {**defaults, **given}.items():
        check_number(f"{setting} in the loss_fn_config of {name}", value, 0, sys.float_info.max)
        settings[setting] = float(value or 0)
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
        raise ValueError("clip_low_threshold must not be above clip_high_threshold")
    return settings
