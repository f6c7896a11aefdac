"""Draws the token that the whole head would give, but reads only about half of its bytes.

An int8 copy of the head bounds each token's score, which is its logit over the temperature plus its noise. A token
whose upper bound is below another's lower bound cannot be drawn. The others survive, and get their true logits, with
the bits of `invariant.product`. The usual sampler then chooses among them.
"""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jax_moe.ops.dense import LinearWeights
from jax_moe.ops.invariant import InvariantKernels
from jax_moe.ops.launch import Launcher
from jax_moe.ops.sampling import draws
from jax_moe.ops.sampling.draws import SamplingArrays
from jax_moe.ops.screen import bounds, quantize, survivors, tuning
from jax_moe.ops.screen.bounds import Noise
from jax_moe.ops.screen.quantize import QuantizedHead
from jax_moe.sampling_params import SamplerTier

_SMALLEST_HEAD = 2**25  # Values. Half of a smaller head is read in less time than the screen's launches take.
_WIDEST_HEAD = 16384  # A row must fit one program's registers.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Screen:
    head: QuantizedHead
    launch: Launcher = field(metadata={"static": True})

    @property
    def max_rows(self) -> int:
        return tuning.MAX_ROWS

    def sample(
        self, weight: jax.Array, x: jax.Array, arrays: SamplingArrays, tier: SamplerTier
    ) -> tuple[jax.Array, jax.Array]:
        """Return a token for each row of x [rows, hidden], and its logit."""
        if tier > SamplerTier.PLAIN or arrays.edits is not None:
            raise ValueError(
                "a screened head can be sampled only with a temperature: filters and edits need every logit"
            )

        values = draws.noise(arrays, len(weight)) if tier == SamplerTier.PLAIN else None
        noise = None if values is None else Noise(values, draws.temperatures(arrays))
        logits = surviving_logits(self, weight, x, noise)
        token_ids = draws.sample(logits, arrays, tier, values)
        return token_ids, jnp.take_along_axis(logits, token_ids[:, None], axis=1)[:, 0]

    def all_logits(self, weight: jax.Array, x: jax.Array) -> jax.Array:
        """Return the whole head's logits, with the bits that the survivors get."""
        return InvariantKernels(self.launch).logits(x, LinearWeights(weight, None))


def applies(weight: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Return whether a head [vocab, hidden] is worth screening. It must also have no bias and no adapter."""
    return weight.dtype == jnp.bfloat16 and weight.size >= _SMALLEST_HEAD and weight.shape[1] <= _WIDEST_HEAD


def size_in_bytes(weight: jax.Array | jax.ShapeDtypeStruct) -> int:
    return sum(each.size * each.dtype.itemsize for each in quantize.head_shapes(*weight.shape))


@functools.partial(jax.jit, static_argnames="launch")
def make(weight: jax.Array, launch: Launcher) -> Screen:
    return Screen(quantize.head(launch, weight), launch)


@functools.partial(jax.jit, donate_argnames="old", keep_unused=True)
def refresh(old: Screen, weight: jax.Array) -> Screen:
    """Return the screen of a changed weight, at the addresses of the old screen, which is donated."""
    _check_shape(old, weight)
    return make(weight, old.launch)


def surviving_logits(screen: Screen, weight: jax.Array, x: jax.Array, noise: Noise | None) -> jax.Array:
    """Return float32 [rows, vocab], with minus infinity for the tokens that no row can draw."""
    _check_shape(screen, weight)
    if x.dtype != weight.dtype:
        raise ValueError(f"a screened head in {weight.dtype} needs hidden states of that type, not {x.dtype}")

    launch = screen.launch
    tiles = tuning.for_rows(launch.capability, len(x))
    states = quantize.states(launch, x)
    ceilings, floors = launch(bounds.call(screen.head, states, noise, tiles.bounds))
    return launch(survivors.call(x, weight, ceilings, floors, tiles.survivors))[0]


def _check_shape(screen: Screen, weight: jax.Array) -> None:
    if screen.head.codes.shape != quantize.head_shapes(*weight.shape)[0].shape:
        raise ValueError(f"the screen was not made for a head of shape {weight.shape}")
