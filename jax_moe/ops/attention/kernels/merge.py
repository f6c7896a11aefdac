"""Merges the partial results of the queries whose keys were split among several tiles."""

import jax
import triton
import triton.language as tl

from jax_moe.ops.attention.kernels.forward import NO_LOGIT, add_part
from jax_moe.ops.attention.tiles import Split
from jax_moe.ops.launch import KernelCall

_SPLIT_FIELDS = tl.constexpr(len(Split._fields))
_ROWS = 64  # That a program reads at once. Each is one head of one part.
_FEW_SPLITS = 8  # So few may each have many parts. With more, each program takes several heads.
_MOST_HEADS = 8
_MOST_PROGRAMS = 192  # For each block of heads. If there are more splits, each program takes several.


def call(out: jax.Array, parts: jax.Array, part_lse: jax.Array, splits: jax.Array, one_by_one: bool) -> KernelCall:
    """Describe a launch that gives `out`, with the rows of the split queries filled in."""
    _, heads, dim = parts.shape
    block = 1 if one_by_one or len(splits) <= _FEW_SPLITS else min(heads & -heads, _MOST_HEADS)
    return KernelCall(
        kernel=merge_parts,
        inputs=[out, parts, part_lse, splits, len(splits)],
        outputs=[jax.ShapeDtypeStruct(out.shape, out.dtype)],
        aliases={0: 0},
        grid=(min(len(splits), _MOST_PROGRAMS), heads // block),
        constants={"HEADS": heads, "DIM": dim, "BLOCK": block, "PARTS": _ROWS // block, "ONE_BY_ONE": one_by_one},
    )


@triton.jit
def merge_parts(
    _out_before,
    parts,
    part_lse,
    splits,
    split_count,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ONE_BY_ONE: tl.constexpr,
):
    """Each program weighs the parts of a block of heads by their log-sum-exp, always in the same order."""
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lanes = tl.arange(0, DIM)

    for index in range(tl.program_id(0), split_count, tl.num_programs(0)):
        split = splits + index * _SPLIT_FIELDS
        query_count = tl.load(split)
        query_start = tl.load(split + 1)
        first_row = tl.load(split + 2)
        own_count = tl.load(split + 3)
        first_shared_row = tl.load(split + 4)
        count = own_count + tl.load(split + 5)
        group_size = tl.load(split + 6)

        for offset in range(query_count):
            result = tl.zeros([BLOCK, DIM], tl.float32)
            lse = tl.full([BLOCK], NO_LOGIT, tl.float32)
            if ONE_BY_ONE:  # As a tile that is not split does it. Nothing is shared then.
                for part in tl.range(own_count, loop_unroll_factor=4):
                    row = (first_row + part * query_count + offset) * HEADS + heads
                    values = tl.load(parts + row[:, None] * DIM + lanes)
                    result, lse = add_part(result, lse, values, tl.load(part_lse + row))
            else:
                for first in range(0, count, PARTS):
                    numbers = first + tl.arange(0, PARTS)[:, None]
                    own_rows = first_row + numbers * query_count + offset
                    rows = tl.where(
                        numbers < own_count, own_rows, first_shared_row + (numbers - own_count) * group_size
                    )
                    mean, mean_lse = _weigh(parts, part_lse, rows * HEADS + heads, numbers < count, DIM)
                    result, lse = add_part(result, lse, mean, mean_lse)

            target = (query_start + offset).to(tl.int64) * HEADS + heads
            tl.store(out + target[:, None] * DIM + lanes, result.to(out.dtype.element_ty))


@triton.jit
def _weigh(parts, part_lse, rows, exists, DIM: tl.constexpr):
    """Return the weighted mean of the partial results at `rows` [parts, heads], and its log-sum-exp."""
    lse = tl.load(part_lse + rows, exists, other=float("-inf"))
    results = tl.load(parts + rows[:, :, None] * DIM + tl.arange(0, DIM), exists[:, :, None], other=0.0)
    peak = tl.max(lse, 0)
    weights = tl.exp2(lse - peak)
    total = tl.sum(weights, 0)
    return tl.sum(results * weights[:, :, None], 0) / total[:, None], peak + tl.log2(total)
