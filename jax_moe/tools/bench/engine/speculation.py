"""The drafters of the speculative cases.

A seeded head predicts nothing, so a synthetic case accepts drafts by chance. Its speed is real, but its text is not.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.engine.speculation.drafters import Eagle3Drafter, NgramDrafter, drafter_for
from jax_moe.model import Model
from jax_moe.tools.bench.engine.cases import Speculation
from jax_moe.tools.weights import seeded


@dataclass(frozen=True, kw_only=True)
class SyntheticConfig(SpeculativeConfig):
    acceptance_length: float

    @property
    def lookup(self) -> tuple[int, int]:
        """Allow a match of no tokens, since random text matches nothing."""
        return 0, super().lookup[1]

    @property
    def rate(self) -> float:
        """The chance of each draft, once those before it are accepted, that gives the acceptance length."""

        def length_at(rate: float) -> float:
            return sum(rate**drafts for drafts in range(self.num_speculative_tokens + 1))

        rates = [thousandths / 1000 for thousandths in range(1001)]
        return min(rates, key=lambda rate: abs(length_at(rate) - self.acceptance_length))


@dataclass(frozen=True, kw_only=True)
class _ByChance:
    rate: float = field(metadata={"static": True})

    def adjust_draws(self, drawn: jax.Array, inputs: jax.Array, valid: jax.Array, keys: jax.Array) -> jax.Array:
        """Replace a draw by its draft where chance accepts the draft, and make the two differ elsewhere."""
        drafts = jnp.roll(inputs, -1, axis=1)
        has_draft = jnp.roll(valid, -1, axis=1).at[:, -1].set(False)
        is_lucky = jax.vmap(jax.random.uniform)(keys).reshape(drawn.shape) < self.rate
        other = jnp.where(drawn == drafts, drawn ^ 1, drawn)
        return jnp.where(has_draft, jnp.where(is_lucky, drafts, other), drawn)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _NgramByChance(_ByChance, NgramDrafter):
    pass


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Eagle3ByChance(_ByChance, Eagle3Drafter):
    pass


@drafter_for.register
def _drafter_by_chance(config: SyntheticConfig, model: Model) -> _NgramByChance | _Eagle3ByChance:
    drafter = drafter_for.dispatch(SpeculativeConfig)(config, model)
    kind = _NgramByChance if isinstance(drafter, NgramDrafter) else _Eagle3ByChance
    return kind(**vars(drafter), rate=config.rate)


@contextmanager
def config_of(speculation: Speculation | None, model: ModelConfig) -> Iterator[SpeculativeConfig | None]:
    """Yield the `speculative_config` of a case. Its seeded head, if it has one, lasts until the context ends."""
    if speculation is None:
        yield None
        return
    if speculation.acceptance_length is None:
        yield SpeculativeConfig(method=speculation.method, num_speculative_tokens=speculation.drafts)
        return

    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        has_head = speculation.method == "eagle3"
        if has_head:
            seeded.write_draft_head(Path(folder), model)
        yield SyntheticConfig(
            method=speculation.method,
            num_speculative_tokens=speculation.drafts,
            model=folder if has_head else None,
            acceptance_length=speculation.acceptance_length,
        )
