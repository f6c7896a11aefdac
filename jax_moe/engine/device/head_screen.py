"""When the engine draws through `ops.screen`. That needs Triton, so it is imported only on a GPU."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from bridge.interop import on_gpu
from jax_moe.model.head import Head
from jax_moe.model.linear import is_plain
from jax_moe.ops import attention
from jax_moe.ops.sampling import draws
from jax_moe.ops.sampling.draws import SamplingArrays
from jax_moe.sampling_params import SamplerTier, SamplerVariant

if TYPE_CHECKING:
    from jax_moe.ops.screen import Screen


class Draws(NamedTuple):
    token_ids: jax.Array  # [rows]
    own_logits: jax.Array  # [rows], of those tokens.
    logits: jax.Array | None  # [rows, vocab], unless the screen has skipped some.


def size_in_bytes(head: Head) -> int:
    """Return the memory that the head's screen would take, or 0 if the head cannot have one."""
    is_one_matrix = head.lora is None and is_plain(head.layer) and head.layer.bias is None
    if not (on_gpu() and is_one_matrix):
        return 0

    from jax_moe.ops import screen

    weight = head.layer.weight[...]
    return screen.size_in_bytes(weight) if screen.applies(weight) else 0


def screen_of(head: Head, old: "Screen | None" = None) -> "Screen | None":
    """Return the head's screen, if it can have one. It takes the memory of the `old` one."""
    if not size_in_bytes(head):
        return None

    from jax_moe.ops import screen

    weight = head.layer.weight[...]
    return screen.make(weight, attention.launcher()) if old is None else screen.refresh(old, weight)


def draw(
    head: Head,
    screen: "Screen | None",
    states: jax.Array,
    adapter_mask: jax.Array | None,
    arrays: SamplingArrays,
    variant: SamplerVariant,
) -> Draws:
    """Draw a token after each of the hidden `states`."""
    if screen is None or len(states) > screen.max_rows:
        logits = head.for_decoding(states, adapter_mask)
    elif variant.tier > SamplerTier.PLAIN or variant.logprobs:  # These need every logit.
        logits = screen.all_logits(head.layer.weight[...], states)
    else:
        return Draws(*screen.sample(head.layer.weight[...], states, arrays, variant.tier), None)

    token_ids = draws.sample(logits, arrays, variant.tier)
    return Draws(token_ids, jnp.take_along_axis(logits, token_ids[:, None], axis=1)[:, 0], logits)
