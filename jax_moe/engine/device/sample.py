"""What the device computes around the forward pass: drafts before it, and tokens after it.

A token is drawn after each query of a decode, and drafts are accepted for as long as they equal those draws. A draw
depends only on the seed and the position, so drafts change no answer. Without drafts, each request has one draw.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.engine.device import head_screen, token_options
from jax_moe.engine.device.forward import Hidden, SlotState, completed
from jax_moe.engine.device.inputs import ON_DEVICE, Inputs, options_of, page_tables, rows_of
from jax_moe.engine.speculation.drafters import Drafter, Progress
from jax_moe.model.head import Head
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.sampling import draws, logprobs
from jax_moe.ops.sampling.draws import SamplingArrays
from jax_moe.ops.sampling.logprobs import TokenLogprobs
from jax_moe.sampling_params import DEVICE_PARAMETERS, MAX_LOGPROBS, LogprobsMode, SamplerVariant

if TYPE_CHECKING:
    from jax_moe.ops.screen import Screen

SUMMARY_FIELDS = 3


class Sampler(NamedTuple):
    """What a sampling program is compiled for."""

    requests: int
    drafts: int
    variant: SamplerVariant
    logprobs_mode: LogprobsMode


class SamplerState(NamedTuple):
    slots: SlotState
    drafter_memory: object
    token_options: jax.Array | None  # Only for the full tier: see that module.


class Sampled(NamedTuple):
    """What the host reads of a step, as in `Results`. The small arrays are joined, since each is a transfer."""

    summary: jax.Array  # [requests, SUMMARY_FIELDS + draws]: its count, finite count and drafts, and then its tokens.
    logprobs: TokenLogprobs | None  # [requests, draws, ...]
    expert_ids: jax.Array | None  # [requests, draws, layers, top_k]


def draft(requests: int, drafter: Drafter, inputs: Inputs[jax.Array], state: SamplerState) -> SamplerState:
    """Leave drafts at each decode's slot: no more than the host has made room for."""
    slots = state.slots
    rows = rows_of(inputs, requests)
    width = slots.next_tokens.shape[1]
    batch = Batch.of_rows(width, rows.query_count, slots.lengths[rows.slot], page_tables(inputs, rows.slot))
    drafts, counts, memory = drafter.propose(state.drafter_memory, batch, slots.next_tokens[rows.slot, 0])

    target = jnp.where(rows.query_count > 0, rows.slot, len(slots.lengths))
    slots = slots._replace(
        next_tokens=slots.next_tokens.at[target, 1:].set(drafts, mode="drop"),
        draft_counts=slots.draft_counts.at[target].set(jnp.minimum(counts, rows.query_count - 1), mode="drop"),
    )
    return state._replace(slots=slots, drafter_memory=memory)


def sample(
    sampler: Sampler,
    head: Head,
    screen: "Screen | None",
    drafter: Drafter | None,
    inputs: Inputs[jax.Array],
    hidden: Hidden,
    allowed: jax.Array | None,
    state: SamplerState,
) -> tuple[Sampled, SamplerState]:
    """Draw each request's next tokens. The last is also left at its slot, where the next step finds it.

    `allowed` is the set of tokens that a grammar allows for each draw, for the full tier.
    """
    slots = state.slots
    width = 1 + sampler.drafts
    given = rows_of(inputs, sampler.requests)
    rows = completed(given, slots)

    # A decode draws after each of its queries, and a prompt after its last.
    draw_count = jnp.where(given.first_position == ON_DEVICE, rows.query_count, rows.samples)
    skipped = rows.query_count - draw_count
    offsets = jnp.arange(width)
    is_drawn = offsets < draw_count[:, None]
    first_position = rows.first_position + skipped
    index = jnp.where(is_drawn, (rows.query_start + skipped)[:, None] + offsets, 0)
    own = jax.tree.map(lambda array: array[index.reshape(-1)], hidden)
    queries = own.tokens.reshape(-1, width)

    positions = first_position[:, None] + 1 + offsets
    arrays = _sampling_arrays(inputs, rows.slot, positions, queries, allowed, state.token_options)
    token_ids, own_logits, logits = head_screen.draw(
        head, screen, own.states, own.adapter_mask, arrays, sampler.variant
    )
    drawn = token_ids.astype(jnp.int32).reshape(-1, width)
    if drafter and sampler.drafts:
        drawn = drafter.adjust_draws(drawn, queries, is_drawn, draws.keys(arrays))

    accepted = ((drawn[:, :-1] == queries[:, 1:]) & is_drawn[:, 1:]).cumprod(axis=1).sum(axis=1, dtype=jnp.int32)
    count = jnp.minimum(1 + accepted, draw_count)
    target = jnp.where(count > 0, rows.slot, len(slots.lengths))  # A write past the last slot is dropped.
    last = jnp.arange(sampler.requests) * width + accepted
    slots = slots._replace(
        lengths=slots.lengths.at[target].set(first_position + count, mode="drop"),
        next_tokens=slots.next_tokens.at[target, 0].set(drawn.reshape(-1)[last], mode="drop"),
    )

    memory, options = state.drafter_memory, state.token_options
    if drafter:
        kept = Batch.of_rows(width, count, first_position, page_tables(inputs, rows.slot))
        memory = drafter.observe(memory, Progress(kept, own.tokens, drawn.reshape(-1), own.features))
        memory = drafter.note_last(memory, target, None if own.features is None else own.features[last])
    if options is not None:
        options = token_options.count_tokens(options, target, drawn, offsets < count[:, None])

    # A NaN wins every argmax, so one look at the chosen logit is enough.
    is_finite = jnp.isfinite(own_logits).reshape(-1, width)
    finite_count = is_finite.cumprod(axis=1).sum(axis=1, dtype=jnp.int32)
    summary = jnp.column_stack([count, finite_count, draw_count - 1, drawn])
    details = (_logprobs(sampler, logits, arrays, drawn.reshape(-1)), own.expert_ids)
    details = jax.tree.map(lambda flat: flat.reshape(-1, width, *flat.shape[1:]), details)
    return Sampled(summary, *details), SamplerState(slots, memory, options)


def _sampling_arrays(
    inputs: Inputs[jax.Array],
    slot: jax.Array,
    positions: jax.Array,
    queries: jax.Array,
    allowed: jax.Array | None,
    options_table: jax.Array | None,
) -> SamplingArrays:
    """Describe each draw as it would be if all drafts up to it were accepted. `positions` is [requests, draws]."""
    slot = slot.repeat(positions.shape[1])
    options = options_of(inputs, slot)
    edits = None
    if options_table is not None:
        generated = positions.reshape(-1) - options["prompt_length"]
        edits = token_options.edits_of(options_table[slot], options["bias_count"], generated, queries[:, 1:], allowed)
    return SamplingArrays(
        options={name: options[name] for name in DEVICE_PARAMETERS},
        seed=jnp.stack([options["seed_high"], options["seed_low"]], axis=1),
        position=positions.reshape(-1),
        edits=edits,
    )


def _logprobs(
    sampler: Sampler, logits: jax.Array | None, arrays: SamplingArrays, token_ids: jax.Array
) -> TokenLogprobs | None:
    if not sampler.variant.logprobs:
        return None
    assert logits is not None
    mode = sampler.logprobs_mode
    if mode.is_processed:
        logits = draws.processed(logits, arrays, sampler.variant.tier, token_ids)
    return logprobs.score(logits, token_ids, MAX_LOGPROBS, mode.is_normalised)


def score_prompts(
    size: int, top: int, head: Head, hidden: Hidden, start: jax.Array, into: TokenLogprobs
) -> TokenLogprobs:
    """Write the logprobs of what follows `size` tokens from `start` on, with the `top` likeliest tokens there."""
    states, following, mask = jax.tree.map(
        lambda each: jax.lax.dynamic_slice_in_dim(each, start, size),
        (hidden.states, hidden.following, hidden.adapter_mask),
    )
    scores = logprobs.score(head(states, mask), following, top)
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), into, scores)
