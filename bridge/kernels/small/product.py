"""A Triton kernel for either product of a small batch, on Hopper's MXFP4 layout.

Its launches overlap, through CUDA's programmatic dependent launch. Once every block of a kernel has called
`gdc_launch_dependents`, the next kernel may start; that one calls `gdc_wait` before it reads what the first writes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton_kernels.swiglu import swiglu_fn

from bridge.kernels.mxfp4.hopper import SHRINK_EXPONENT, TILE_ROWS, WARPS, load_tile, shrunk_weights
from bridge.kernels.small.adapter import widened
from bridge.kernels.small.groups import ENTRY_SIZE, FINISHED_FIELD, read_entry
from bridge.kernels.tuning import ProductTuning
from bridge.spec import Projection

# With so few rows in a tile, Triton multiplies warp by warp, and no warp waits for the others.
_FEWEST_ROWS = tl.constexpr(8)


class Swiglu(NamedTuple):
    alpha: float
    limit: float | None


def product(
    x: torch.Tensor,
    ids: torch.Tensor,
    table: torch.Tensor | None,
    projection: Projection[torch.Tensor],
    narrow: torch.Tensor | None,
    out: torch.Tensor,
    tuning: ProductTuning,
    swiglu: Swiglu | None = None,
) -> None:
    """Each pair's row of x times its expert's matrix, plus the bias.

    Args:
        x: [tokens, inputs] for a layer's first product, and [pairs, inputs] for its second.
        ids: [tokens, top_k].
        table: The one that `groups.fill` has just filled. A group's second product starts as soon as its first is
            done. Without a table there is one token, and each of its pairs is a group.
        projection: In Hopper's layout.
        narrow: If the projection has an adapter, what `adapter.fill` has just filled.
        out: [pairs, outputs / 2] for the first product. [pairs, parts, outputs] for the second, whose parts add up.
        tuning: The tiles.
        swiglu: Given for the first product only.
    """
    assert projection.scales is not None
    values = projection.weight.view(torch.int16)
    experts, outputs = projection.bias.shape
    pairs = ids.numel()
    groups = pairs if table is None else len(table)

    grid = (tuning.parts, triton.cdiv(outputs, tuning.width), groups)
    _product[grid](
        x=x,
        ids=ids,
        table=table,
        values=values,
        scales=projection.scales,
        bias=projection.bias,
        narrow=narrow,
        b=projection.adapter and projection.adapter.b,
        out=out,
        value_stride=values.stride(0),
        scale_stride=projection.scales.stride(0),
        bias_stride=projection.bias.stride(0),
        alpha=None if swiglu is None else swiglu.alpha,
        limit=None if swiglu is None else swiglu.limit,
        EXPERTS=experts,
        PAIRS_PER_ROW=pairs // len(x),
        OUTPUTS=outputs,
        INPUTS=x.shape[1],
        RANK=None if narrow is None else narrow.shape[-1],
        NARROW_PARTS=None if narrow is None else narrow.shape[1],
        WIDTH=tuning.width,
        STEP=tuning.step,
        PARTS=tuning.parts,
        ROWS=tuning.rows,
        num_warps=WARPS,
        num_stages=tuning.stages,
        # One token's first product follows none of our kernels, and reads the ids at once.
        launch_pdl=swiglu is None or table is not None,
    )


@triton.jit
def _product(
    x,
    ids,
    table,
    values,
    scales,
    bias,
    narrow,
    b,
    out,
    value_stride,
    scale_stride,
    bias_stride,
    alpha,
    limit,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    NARROW_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each program computes one group's rows, for one block of WIDTH outputs, from one part of the inputs."""
    IS_FIRST_PRODUCT: tl.constexpr = alpha is not None
    part = tl.program_id(0)
    block = tl.program_id(1)
    group = tl.program_id(2)

    # `pairs` is [ROWS, 1], with -1 for an empty row.
    if table is None:
        expert, pairs = _wait_for_pair(ids, group, ROWS)
    elif IS_FIRST_PRODUCT:
        expert, pairs = _wait_for_table(table + group * ENTRY_SIZE)
    else:
        expert, pairs = _wait_for_first_product(table + group * ENTRY_SIZE, 2 * INPUTS)
    rows = tl.arange(0, ROWS)[:, None]

    if (expert >= 0) & (expert < EXPERTS):
        own_values = values + expert.to(tl.int64) * value_stride
        own_scales = scales + expert.to(tl.int64) * scale_stride
        outputs = block * WIDTH + tl.arange(0, WIDTH)
        bias_pointers = bias + expert * bias_stride + outputs
        # Only the first part adds the bias.
        own_bias = tl.load(bias_pointers, mask=(outputs < OUTPUTS) & (part == 0), other=0.0)

        shrunk = _multiply(
            x, pairs, rows, own_values, own_scales, part, block, PAIRS_PER_ROW, OUTPUTS, INPUTS, WIDTH, STEP, PARTS
        )
        result = shrunk * 2.0**SHRINK_EXPONENT + own_bias  # [ROWS, WIDTH]
        # A whole sum is rounded as a large batch stores it, with the adapter's share apart. Then both give equal bits.
        ROUNDS: tl.constexpr = PARTS == 1 and not IS_FIRST_PRODUCT
        if ROUNDS:
            result = _rounded(result)
        if narrow is not None:
            own_b = b + expert * RANK * OUTPUTS
            if ROUNDS:
                zeros = tl.zeros_like(result)
                result += _rounded(widened(zeros, narrow, own_b, pairs, outputs, RANK, NARROW_PARTS, OUTPUTS))
            elif part == 0:
                result = widened(result, narrow, own_b, pairs, outputs, RANK, NARROW_PARTS, OUTPUTS)

        if IS_FIRST_PRODUCT:
            columns = block * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
            activations = swiglu_fn(result, alpha, limit)
            pointers = out + pairs * (OUTPUTS // 2) + columns
            tl.store(pointers, activations, mask=(pairs >= 0) & (columns < OUTPUTS // 2))
            if table is not None:
                tl.debug_barrier()  # Every thread has stored before the count says so.
                tl.atomic_add(table + group * ENTRY_SIZE + FINISHED_FIELD, WIDTH, sem="release")
        else:
            pointers = out + (pairs * PARTS + part) * OUTPUTS + outputs
            tl.store(pointers, result, mask=(pairs >= 0) & (outputs < OUTPUTS))


@triton.jit
def _rounded(values):
    return values.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _wait_for_pair(ids, pair, ROWS: tl.constexpr):
    """The expert and the pairs of a group that is one pair, once its x is there."""
    gdc_launch_dependents()
    expert = tl.load(ids + pair)
    gdc_wait()  # Only x comes from the kernel before.

    rows = tl.arange(0, ROWS)[:, None]
    return expert, tl.where(rows == 0, pair, -1)


@triton.jit
def _wait_for_table(entry):
    """A group's expert and pairs, once the table is filled."""
    gdc_wait()
    # The second product starts once every block of the first has come here, so its wait cannot starve one.
    gdc_launch_dependents()
    return read_entry(entry)


@triton.jit
def _wait_for_first_product(entry, FIRST_OUTPUTS: tl.constexpr):
    """A group's expert and pairs, once the first product has written all its outputs for that group."""
    gdc_launch_dependents()
    expert, pairs = read_entry(entry)

    # This kernel must not end before the first does. The block of part 0, block 0 and the last group sees to that.
    if tl.program_id(0) + tl.program_id(1) + tl.num_programs(2) - 1 == tl.program_id(2):
        gdc_wait()
    while tl.atomic_add(entry + FINISHED_FIELD, 0, sem="acquire") < tl.where(expert >= 0, FIRST_OUTPUTS, 0):
        pass
    return expert, pairs


@triton.jit
def _multiply(
    x,
    pairs,
    rows,
    values,
    scales,
    part,
    block,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
):
    """The pairs' rows of x times one block of shrunk weights, over one part of the inputs: [ROWS, WIDTH].

    Only one token's first product has folded tiles. Rows of x that would be empty then hold the other fold's inputs.
    """
    ROWS: tl.constexpr = pairs.shape[0]
    FOLDS: tl.constexpr = TILE_ROWS // WIDTH
    RUN: tl.constexpr = STEP // FOLDS
    STEPS: tl.constexpr = triton.cdiv(INPUTS, STEP)

    # The weights are the left operand, which tensor cores can take from registers.
    total = tl.zeros([TILE_ROWS, ROWS], tl.float32)
    for step in range(part * STEPS // PARTS, (part + 1) * STEPS // PARTS):
        codes, exponents = load_tile(values, scales, block, step, OUTPUTS, INPUTS, WIDTH, STEP)
        inputs = step * STEP + tl.arange(0, RUN)
        if FOLDS == 1:
            pointers = x + pairs // PAIRS_PER_ROW * INPUTS + inputs
            x_tile = tl.load(pointers, mask=(pairs >= 0) & (inputs < INPUTS), other=0.0)
        else:
            folded_inputs = inputs + rows * RUN
            pointers = x + folded_inputs
            x_tile = tl.load(pointers, mask=(rows < FOLDS) & (folded_inputs < INPUTS), other=0.0)

        weights = shrunk_weights(codes, exponents)  # [TILE_ROWS, RUN]
        if ROWS == _FEWEST_ROWS:
            weights = _by_thread(weights)
            x_tile = _by_thread(x_tile)
        total = tl.dot(weights, x_tile.trans(), total)

    result = total.trans()  # [ROWS, TILE_ROWS]
    if FOLDS > 1:
        # Keep each fold of the weights with its own fold of x, and add the folds.
        is_own_fold = rows == tl.arange(0, TILE_ROWS) // WIDTH
        by_fold = tl.sum(tl.where(is_own_fold, result, 0.0), 0).reshape(FOLDS, WIDTH)
        result = tl.sum(by_fold, 0)[None].broadcast_to(ROWS, WIDTH)
    return result


@triton.jit
def _by_thread(tile):
    """Each 32 inputs in the order in which a warp's threads hold them. Otherwise they would pass shared memory."""
    split = tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 4, 2)
    return split.trans(0, 1, 3, 2, 4).reshape(tile.shape)
