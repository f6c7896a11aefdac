"""The forward pass of one engine step, as a pure function."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.engine.device.inputs import ON_DEVICE, Inputs, Row, options_of, page_tables, rows_of
from jax_moe.engine.speculation.drafters import Drafter, Progress
from jax_moe.model import Model, lora, transformer
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.attention.cache import KVCache

_FEWEST_TOKENS_TO_SKIP = 256  # In a smaller step, the last layer would save less than it takes to say what to skip.


class SlotState(NamedTuple):
    """What the device knows of each running request, so that its next step need not wait for the host."""

    lengths: jax.Array  # [slots]: the positions that are in the cache.
    next_tokens: jax.Array  # [slots, 1 + drafts]: the token last sampled, which is the next input, and drafts after it.
    draft_counts: jax.Array  # [slots]


class Memory(NamedTuple):
    """What is remembered of the positions in each page."""

    cache: KVCache
    drafter: object = None


class Hidden(NamedTuple):
    """What the forward pass leaves for the sampler. Each array has a first axis of tokens."""

    tokens: jax.Array
    following: jax.Array  # The token after each token of a prompt.
    states: jax.Array
    expert_ids: jax.Array | None  # [tokens, layers, top_k], if the engine returns them.
    features: jax.Array | None  # [tokens, hidden], if a drafter needs them.
    adapter_mask: jax.Array | None  # As in `Batch`, if a bank has adapters for the head.


def completed(rows: Row[jax.Array], slots: SlotState) -> Row[jax.Array]:
    """Fill in what only the device knows of a decode: its position, and how many drafts it really has."""
    is_decode = rows.first_position == ON_DEVICE
    available = 1 + slots.draft_counts[rows.slot]
    return rows._replace(
        first_position=jnp.where(is_decode, slots.lengths[rows.slot], rows.first_position),
        query_count=jnp.where(is_decode, jnp.minimum(rows.query_count, available), rows.query_count),
    )


def forward(
    size: int,
    lora_rank: int | None,
    model: Model,
    drafter: Drafter | None,
    inputs: Inputs[jax.Array],
    slots: SlotState,
    memory: Memory,
) -> tuple[Hidden, Memory]:
    """Run a step that is padded to `size` tokens. With `lora_rank`, the model's adapters are those of a bank."""
    given = rows_of(inputs, size)
    is_decode = given.first_position == ON_DEVICE
    rows = completed(given, slots)
    batch = Batch.of(size, rows.query_start, rows.query_count, rows.first_position, page_tables(inputs, rows.slot))

    slot = rows.slot[batch.request]
    offset = jnp.arange(size) - rows.query_start[batch.request]
    tokens = jnp.where(
        is_decode[batch.request], slots.next_tokens.at[slot, offset].get(mode="clip"), inputs.tokens[:size]
    )
    is_last = offset == rows.query_count[batch.request] - 1
    following = jnp.where(is_last, rows.next_token[batch.request], jnp.roll(tokens, -1))
    if lora_rank:
        batch = dataclasses.replace(batch, adapter_mask=_adapter_mask(model, inputs, slot, lora_rank))

    # Of a prompt, only the last token's result is read, unless its logprobs or routing are reported,
    # or a drafter taps the last layer's output.
    needed = batch.only_last_queries(is_decode | (rows.reports_prompt > 0), rows.samples)
    skips = size >= _FEWEST_TOKENS_TO_SKIP and not (drafter and model.config.num_layers in drafter.taps())
    output = transformer.forward(model, tokens, batch, memory.cache, needed=needed if skips else None)
    assert output.cache is not None
    memory = memory._replace(cache=output.cache)

    features = drafter.features(output.residuals) if drafter else None
    if drafter:  # The sampler shows it the other tokens, once it has drawn what follows them.
        counts = jnp.where(is_decode, 0, rows.query_count - rows.samples)
        known = Batch.of(size, rows.query_start, counts, rows.first_position, batch.pages)
        memory = memory._replace(drafter=drafter.observe(memory.drafter, Progress(known, tokens, following, features)))
    head_mask = None if model.head_lora is None else batch.adapter_mask
    return Hidden(tokens, following, output.hidden, output.expert_ids, features, head_mask), memory


def _adapter_mask(model: Model, inputs: Inputs[jax.Array], slot: jax.Array, rank: int) -> jax.Array:
    """Return which of the bank's ranks each token uses: those of its request's adapter."""
    width = next(iter(lora.adapters_of(model).values())).rank
    return options_of(inputs, slot)["lora_slot"][:, None] == jnp.arange(width) // rank
