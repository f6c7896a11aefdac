"""GPT-OSS's router in Triton: the norm with the logits, then the top k with their softmax."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _logits(
    x, scale, weight, bias, normed, logits, eps, HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
):
    gdc_launch_dependents()
    token, block = tl.program_id(1), tl.program_id(0)
    experts, columns = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, triton.next_power_of_2(HIDDEN))[None]
    weights = tl.load(weight + experts * HIDDEN + columns, (experts < EXPERTS) & (columns < HIDDEN), 0.0)
    offsets = tl.load(bias + experts, experts < EXPERTS)
    factors = tl.load(scale + columns, columns < HIDDEN, 0.0)
    row = tl.load(x + token * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)
    row = (row * tl.rsqrt(tl.sum(row * row) / HIDDEN + eps) * factors).to(normed.dtype.element_ty)
    tl.store(normed + token * HIDDEN + columns, row, (columns < HIDDEN) & (block == 0))
    products = tl.sum(weights.to(tl.float32) * row.to(tl.float32), 1, keep_dims=True)
    tl.store(logits + token * EXPERTS + experts, products + offsets, experts < EXPERTS)


@triton.jit
def _choose(logits, valid, ids, gates, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    token, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    chosen = tl.where(tl.load(valid + token), experts, -1)
    gdc_wait()
    own = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    # An expert's rank is the number that beat it. NaN counts as the largest, so that every rank is taken.
    keys = tl.where(own == own, own, float("inf"))
    beaten = (keys[None] > keys[:, None]) | ((keys[None] == keys[:, None]) & (experts[None] < experts[:, None]))
    rank = tl.sum(beaten.to(tl.int32), 1)
    shares = tl.where(rank < TOP_K, tl.exp(own - tl.max(keys)), 0.0)
    tl.store(ids + token * TOP_K + rank, chosen, rank < TOP_K)
    tl.store(gates + token * TOP_K + rank, shares / tl.sum(shares), rank < TOP_K)


def route(
    out: tuple[torch.Tensor, ...], x: torch.Tensor, valid: torch.Tensor, *weights: torch.Tensor, eps: float
) -> None:
    """`weights` are the norm's scale and the router's matrix and bias; `out` the normed x, ids, gates and logits."""
    (normed, ids, gates, logits), (tokens, experts) = out, out[3].shape
    block = 1 if tokens * experts <= 256 else 4
    _logits[triton.cdiv(experts, block), tokens](
        x, *weights, normed, logits, eps, x.shape[1], experts, block, num_warps=8
    )
    warps = 1 if experts <= 32 else 8
    _choose[(tokens,)](logits, valid, ids, gates, experts, ids.shape[1], num_warps=warps, launch_pdl=True)
