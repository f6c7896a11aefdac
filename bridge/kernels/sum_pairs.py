"""A Triton kernel that ends the layer: each token's sum of its experts' results, weighted by the gates."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from bridge.spec import Routed

_BLOCK = 1024  # Columns for one program.
_SMALL_BATCH_BLOCK = 256


def sum_pairs(
    results: torch.Tensor,
    row_of_pair: torch.Tensor | None,
    tokens: Routed[torch.Tensor],
    experts: int,
    out: torch.Tensor,
    early: bool,
) -> None:
    """Write all of `out` [tokens, hidden]. A token that has no expert gets exactly zero.

    Args:
        results: [rows, parts, hidden]. A row's parts add up to one pair's result.
        row_of_pair: [pairs], or None if the rows are in the pairs' order.
        tokens: For their ids and gates.
        experts: How many there are.
        out: The layer's result.
        early: For a small batch: launch while the product before is still running.
    """
    token_count, top_k = tokens.ids.shape
    _, parts, hidden = results.shape
    block = _SMALL_BATCH_BLOCK if early else _BLOCK

    grid = (token_count, triton.cdiv(hidden, block))
    _sum[grid](
        results=results,
        ids=tokens.ids,
        gates=tokens.gates,
        row_of_pair=row_of_pair,
        out=out,
        EXPERTS=experts,
        TOP_K=top_k,
        PARTS=parts,
        HIDDEN=hidden,
        BLOCK=block,
        EARLY=early,
        launch_pdl=early,
    )


@triton.jit
def _sum(
    results,
    ids,
    gates,
    row_of_pair,
    out,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Each program sums one block of one token's columns."""
    if EARLY:
        gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)

    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        expert = tl.load(ids + pair)
        has_expert = (expert >= 0) & (expert < EXPERTS)
        row = pair if row_of_pair is None else tl.load(row_of_pair + pair).to(tl.int64)

        result = tl.zeros([BLOCK], tl.float32)
        for part in tl.static_range(PARTS):
            pointers = results + (row * PARTS + part) * HIDDEN + columns
            # With few pairs, reading unused rows takes less time than waiting to know which they are.
            result += tl.load(pointers, mask=(has_expert | EARLY) & (columns < HIDDEN), other=0.0)

        gated = tl.load(gates + pair) * result
        # A graph cannot raise, so an id that is neither an expert nor -1 poisons its token.
        without_expert = tl.where(expert == -1, 0.0, float("nan"))
        total += tl.where(has_expert, gated, without_expert)

    out_pointers = out + token * HIDDEN + columns
    tl.store(out_pointers, total, mask=columns < HIDDEN)
