"""A Triton kernel that sorts a small batch's pairs into *groups*: up to 16 pairs that have the same expert.

The groups' table has one entry of 32 integers for each: its pairs, then its expert, then a count of the outputs that
the first product has finished for it. -1 stands for no pair, or for no expert in an entry that is not needed.
"""

import jax
import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

GROUP_SIZE = tl.constexpr(16)
ENTRY_SIZE = tl.constexpr(32)
EXPERT_FIELD = tl.constexpr(16)
FINISHED_FIELD = tl.constexpr(17)

_WARP_SIZE = 32


def table_shape(pairs: int, experts: int) -> jax.ShapeDtypeStruct:
    """An entry for each group that there can be: one for each expert, and more as the other pairs fill groups."""
    entries = min(pairs, experts) + max(0, pairs - experts) // GROUP_SIZE.value
    return jax.ShapeDtypeStruct((entries, ENTRY_SIZE.value), np.int32)


def fill(table: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    """Write the `table` for `ids` [tokens, top_k]."""
    pairs = ids.numel()
    grid = (len(table),)
    _fill[grid](
        table=table,
        ids=ids,
        pair_count=pairs,
        EXPERTS=experts,
        PAIRS=max(_WARP_SIZE, triton.next_power_of_2(pairs)),
    )


@triton.jit(do_not_specialize=["pair_count"])
def _fill(table, ids, pair_count, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """Each program reads all the ids, and writes one entry. Groups are numbered in the order of their experts."""
    gdc_launch_dependents()
    group = tl.program_id(0)
    pairs = tl.arange(0, PAIRS)
    places = tl.arange(0, GROUP_SIZE)[:, None]
    id_pointers = ids + pairs
    pair_experts = tl.load(id_pointers, mask=pairs < pair_count, other=-1)

    # How many groups each expert needs. One more bin takes the pairs that have no expert, and a warp needs 32 in all.
    BINS: tl.constexpr = triton.next_power_of_2(EXPERTS + 31)
    has_expert = (pair_experts >= 0) & (pair_experts < EXPERTS)
    counts = tl.histogram(tl.where(has_expert, pair_experts, EXPERTS), BINS)
    group_counts = tl.where(tl.arange(0, BINS) < EXPERTS, (counts + GROUP_SIZE - 1) // GROUP_SIZE, 0)

    # This group's expert, and how many of that expert's pairs its earlier groups take.
    ends_earlier = tl.cumsum(group_counts, 0) <= group
    expert = tl.sum(ends_earlier.to(tl.int32))
    first_group = tl.sum(tl.where(ends_earlier, group_counts, 0))
    taken = (group - first_group) * GROUP_SIZE

    # Each pair's number among those of this expert.
    is_own = pair_experts == expert
    numbers = tl.where(is_own, tl.cumsum(is_own.to(tl.int32), 0) - 1, -1)

    entry = table + group * ENTRY_SIZE
    pair_fields = entry + places
    matches = tl.where(numbers == taken + places, pairs, -1)  # [GROUP_SIZE, PAIRS]
    tl.store(pair_fields, tl.max(matches, 1, keep_dims=True))
    tl.store(entry + EXPERT_FIELD, tl.where(expert < EXPERTS, expert, -1))
    tl.store(entry + FINISHED_FIELD, 0)


@triton.jit
def read_entry(entry):
    """A group's expert, and its pairs [16, 1]."""
    expert = tl.load(entry + EXPERT_FIELD)
    pairs = tl.load(entry + tl.arange(0, GROUP_SIZE)[:, None])
    return expert, pairs
