"""Triton kernels for an adapter in a small batch: `x @ a` in a launch of its own, and `@ b` at the end of `product`.

`x @ a` is short but deep, so several programs share a group's inputs, and each leaves its own part of the sum.
A large batch sums it in one part, and so does a small one that is to give the same bits.
"""

import jax
import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from bridge.kernels.small.groups import ENTRY_SIZE, GROUP_SIZE, read_entry
from bridge.spec import MoeSpec, Routed

_PARTS = 4
_RANKS = tl.constexpr(16)  # At a time.
_STEP = tl.constexpr(256)


def shape(spec: MoeSpec, rank: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((spec.pairs, 1 if spec.batch_invariant else _PARTS, rank), np.float32)


def fill(
    narrow: torch.Tensor, x: torch.Tensor, a: torch.Tensor, tokens: Routed[torch.Tensor], table: torch.Tensor
) -> None:
    """Write the rows of `narrow` [pairs, parts, rank] that have an expert. x has a row for each token or each pair."""
    pairs, parts, rank = narrow.shape
    _narrow[(parts, triton.cdiv(rank, _RANKS.value), len(table))](
        x=x,
        a=a,
        mask=tokens.adapter_mask,
        table=table,
        narrow=narrow,
        TOP_K=tokens.ids.shape[1],
        PAIRS_PER_ROW=pairs // len(x),
        INPUTS=x.shape[1],
        RANK=rank,
        PARTS=parts,
        num_warps=2,
        num_stages=1,
        launch_pdl=True,
    )


@triton.jit
def _narrow(
    x,
    a,
    mask,
    table,
    narrow,
    TOP_K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Each program computes one group's rows, for one block of ranks, from one part of the inputs."""
    gdc_launch_dependents()
    gdc_wait()
    part = tl.program_id(0)
    ranks = tl.program_id(1) * _RANKS + tl.arange(0, _RANKS)
    expert, pairs = read_entry(table + tl.program_id(2) * ENTRY_SIZE)
    if expert < 0:
        return

    total = tl.zeros([GROUP_SIZE, _RANKS], tl.float32)
    for step in tl.static_range(triton.cdiv(INPUTS, PARTS * _STEP)):
        inputs = (step * PARTS + part) * _STEP + tl.arange(0, _STEP)
        x_pointers = x + pairs // PAIRS_PER_ROW * INPUTS + inputs
        x_block = tl.load(x_pointers, mask=(pairs >= 0) & (inputs < INPUTS), other=0.0)
        a_pointers = a + (expert * INPUTS + inputs[:, None]) * RANK + ranks
        a_block = tl.load(a_pointers, mask=(inputs[:, None] < INPUTS) & (ranks < RANK), other=0.0)
        total = tl.dot(x_block, a_block, total)

    is_stored = (pairs >= 0) & (ranks < RANK)
    if mask is not None:
        total = tl.where(tl.load(mask + pairs // TOP_K * RANK + ranks, mask=is_stored, other=0) != 0, total, 0.0)
    tl.store(narrow + (pairs * PARTS + part) * RANK + ranks, total, mask=is_stored)


@triton.jit
def widened(onto, narrow, b, pairs, outputs, RANK: tl.constexpr, PARTS: tl.constexpr, OUTPUTS: tl.constexpr):
    """`onto` [pairs, outputs], plus what one expert's adapter adds to these `outputs` of a group."""
    gdc_wait()  # `narrow` comes from the kernel before.
    total = onto.trans()
    for start in tl.range(0, RANK, _RANKS, num_stages=1):
        ranks = start + tl.arange(0, _RANKS)
        summed = tl.zeros([GROUP_SIZE, _RANKS], tl.float32)
        for part in tl.static_range(PARTS):
            pointers = narrow + (pairs * PARTS + part) * RANK + ranks
            summed += tl.load(pointers, mask=(pairs >= 0) & (ranks < RANK), other=0.0)

        b_pointers = b + ranks[:, None] * OUTPUTS + outputs
        b_block = tl.load(b_pointers, mask=(ranks[:, None] < RANK) & (outputs < OUTPUTS), other=0.0)
        total = tl.dot(b_block.trans(), summed.to(b_block.dtype).trans(), total)
    return total.trans()
