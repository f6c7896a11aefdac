"""GPT-OSS's router as two Triton kernels: the norm with the logits, then the top k with their softmax."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from bridge.spec import Routed

_MOST_LOGITS_FOR_ONE_EACH = 256  # Up to here, each logit has a program of its own.


def route(
    out: tuple[Routed[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    valid: torch.Tensor,
    scale: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    eps: float,
) -> None:
    """Norm the tokens, and choose their experts.

    Args:
        out: The normed tokens with their routing, and scratch for the logits: float32 [tokens, experts].
        x: [tokens, hidden].
        valid: bool [tokens]. A token that is not valid gets ids of -1.
        scale: The norm's, [hidden].
        weight: The router's, [experts, hidden].
        bias: The router's, [experts].
        eps: The norm's.
    """
    routed, logits = out
    tokens, experts = logits.shape

    block = 1 if tokens * experts <= _MOST_LOGITS_FOR_ONE_EACH else 4
    _logits[(triton.cdiv(experts, block), tokens)](
        x=x,
        scale=scale,
        weight=weight,
        bias=bias,
        normed=routed.x,
        logits=logits,
        eps=eps,
        HIDDEN=x.shape[1],
        EXPERTS=experts,
        BLOCK=block,
        num_warps=8,
    )
    _choose[(tokens,)](
        logits=logits,
        valid=valid,
        ids=routed.ids,
        gates=routed.gates,
        EXPERTS=experts,
        TOP_K=routed.ids.shape[1],
        num_warps=1 if experts <= 32 else 8,
        launch_pdl=True,
    )


@triton.jit
def _logits(
    x, scale, weight, bias, normed, logits, eps, HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
):
    """Each program norms one token, and computes its logits for one block of experts."""
    gdc_launch_dependents()
    token = tl.program_id(1)
    block = tl.program_id(0)
    experts = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))[None]

    weight_pointers = weight + experts * HIDDEN + columns
    is_expert = experts < EXPERTS
    is_column = columns < HIDDEN
    own_weights = tl.load(weight_pointers, mask=is_expert & is_column, other=0.0)
    own_bias = tl.load(bias + experts, mask=is_expert)
    factors = tl.load(scale + columns, mask=is_column, other=0.0)
    row = tl.load(x + token * HIDDEN + columns, mask=is_column, other=0.0).to(tl.float32)

    # Every block needs the normed row, and the first one stores it.
    mean_square = tl.sum(row * row) / HIDDEN
    normed_row = (row * tl.rsqrt(mean_square + eps) * factors).to(normed.dtype.element_ty)
    normed_pointers = normed + token * HIDDEN + columns
    tl.store(normed_pointers, normed_row, mask=is_column & (block == 0))

    products = tl.sum(own_weights.to(tl.float32) * normed_row.to(tl.float32), 1, keep_dims=True)
    tl.store(logits + token * EXPERTS + experts, products + own_bias, mask=is_expert)


@triton.jit
def _choose(logits, valid, ids, gates, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Each program ranks one token's experts, and stores the best in that order."""
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    own_ids = tl.where(tl.load(valid + token), experts, -1)

    gdc_wait()
    logit_pointers = logits + token * EXPERTS + experts
    own_logits = tl.load(logit_pointers, mask=experts < EXPERTS, other=float("-inf"))

    # An expert's rank is the number that beat it. NaN counts as the largest, so that every rank is taken.
    keys = tl.where(own_logits == own_logits, own_logits, float("inf"))
    is_larger = keys[None] > keys[:, None]
    wins_the_tie = (keys[None] == keys[:, None]) & (experts[None] < experts[:, None])
    rank = tl.sum((is_larger | wins_the_tie).to(tl.int32), 1)

    is_chosen = rank < TOP_K
    exponentials = tl.where(is_chosen, tl.exp(own_logits - tl.max(keys)), 0.0)
    tl.store(ids + token * TOP_K + rank, own_ids, mask=is_chosen)
    tl.store(gates + token * TOP_K + rank, exponentials / tl.sum(exponentials), mask=is_chosen)
