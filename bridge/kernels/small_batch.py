"""The experts' products for a few tokens, on `matmul_ogs`'s MXFP4 layout for Hopper.

With few tokens, `matmul_ogs` waits on its launches and on unpacking. The products here unpack in fewer
instructions, and start while the kernel before them is still running.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton_kernels.swiglu import swiglu_fn

from bridge.kernels.mxfp4 import SHRUNK, WARPS, load_tile, shrunk_weights
from bridge.spec import Projection

_ROWS = tl.constexpr(16)  # In a group's tile.
# In one token's tile. With so few, Triton multiplies warp by warp, and no warp waits for the others.
_TOKEN_ROWS = tl.constexpr(8)
# A group's entry in the table: its slots, its expert, and the outputs that the first product has finished.
_EXPERT, _DONE, _ENTRY = map(tl.constexpr, (16, 17, 32))


class Tuning(NamedTuple):
    width: int  # Outputs in a tile: 64 or 128.
    step: int  # Inputs in a tile.
    stages: int
    parts: int = 1  # Into which the inputs are split.
    folded: bool = False  # For one token: a tile's halves are two runs of inputs, for the same outputs.


@triton.jit(do_not_specialize=["slots"])
def _fill(table, ids, slots, EXPERTS: tl.constexpr, SLOTS: tl.constexpr):
    gdc_launch_dependents()
    group, lanes, nth = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, _ROWS)[:, None]
    chosen = tl.load(ids + lanes, lanes < slots, -1)
    BINS: tl.constexpr = triton.next_power_of_2(EXPERTS + 31)
    counts = tl.histogram(tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS), BINS)
    groups = tl.where(tl.arange(0, BINS) < EXPERTS, (counts + _ROWS - 1) // _ROWS, 0)
    before = tl.cumsum(groups, 0) <= group
    expert, first = tl.sum(before.to(tl.int32)), (group - tl.sum(tl.where(before, groups, 0))) * _ROWS
    order = tl.where(chosen == expert, tl.cumsum((chosen == expert).to(tl.int32), 0) - 1, -1)

    entry = table + group * _ENTRY
    tl.store(entry + nth, tl.max(tl.where(order == first + nth, lanes, -1), 1, keep_dims=True))
    tl.store(entry + _EXPERT, tl.where(expert < EXPERTS, expert, -1))
    tl.store(entry + _DONE, 0)


@triton.jit
def _own_slot(ids, group):
    """The expert and the slots of a group that is one slot, once its x is there."""
    gdc_launch_dependents()
    expert = tl.load(ids + group)
    gdc_wait()  # Only x comes from the kernel before.
    return expert, tl.where(tl.arange(0, _TOKEN_ROWS)[:, None] == 0, group, -1)


@triton.jit
def _own_group(entry, FIRST: tl.constexpr, INPUTS: tl.constexpr):
    """The expert and the slots of a group in the table, once its x is there."""
    if FIRST:
        gdc_wait()
    # The second product starts once every block of the first has come here, so its wait cannot starve one.
    gdc_launch_dependents()
    expert, slot = tl.load(entry + _EXPERT), tl.load(entry + tl.arange(0, _ROWS)[:, None])
    if not FIRST:
        if tl.program_id(0) + tl.program_id(1) + tl.num_programs(2) - 1 == tl.program_id(2):
            gdc_wait()  # One block keeps the stream in order.
        while tl.atomic_add(entry + _DONE, 0, sem="acquire") < tl.where(expert >= 0, 2 * INPUTS, 0):
            pass
    return expert, slot


@triton.jit
def _by_thread(tile):
    """Each 32 inputs in the order in which a warp's threads hold them. Otherwise they would pass shared memory."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 4, 2).trans(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def _product(
    x,
    ids,
    table,
    values,
    scales,
    bias,
    out,
    value_stride,
    scale_stride,
    bias_stride,
    alpha,
    limit,
    EXPERTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    FOLDS: tl.constexpr,
):
    part, block, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if table is None:
        expert, slot = _own_slot(ids, group)
    else:
        expert, slot = _own_group(table + group * _ENTRY, alpha is not None, INPUTS)
    ROWS: tl.constexpr = slot.shape[0]
    nth = tl.arange(0, ROWS)[:, None]

    if (expert >= 0) & (expert < EXPERTS):
        values, scales = values + expert.to(tl.int64) * value_stride, scales + expert.to(tl.int64) * scale_stride
        outputs = block * WIDTH + tl.arange(0, WIDTH)
        offset = tl.load(bias + expert * bias_stride + outputs, (outputs < OUTPUTS) & (part == 0), 0.0)
        total = tl.zeros([FOLDS * WIDTH, ROWS], tl.float32)
        STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
        for step in range(part * STEPS // PARTS, (part + 1) * STEPS // PARTS):
            codes, factors = load_tile(values, scales, block, step, OUTPUTS, INPUTS, WIDTH, STEP, FOLDS)
            inputs = step * STEP + tl.arange(0, STEP // FOLDS)
            if FOLDS == 1:
                rows = tl.load(x + slot // SLOTS_PER_ROW * INPUTS + inputs, (slot >= 0) & (inputs < INPUTS), 0.0)
            else:
                starts = inputs + nth * (STEP // FOLDS)
                rows = tl.load(x + starts, (nth < FOLDS) & (starts < INPUTS), 0.0)
            weights = shrunk_weights(codes, factors)
            if ROWS == _TOKEN_ROWS:
                weights, rows = _by_thread(weights), _by_thread(rows)
            total = tl.dot(weights, rows.trans(), total)
        result = total.trans()
        if FOLDS > 1:
            result = tl.sum(tl.where(nth == tl.arange(0, FOLDS * WIDTH) // WIDTH, result, 0.0), 0)
            result = tl.sum(result.reshape(FOLDS, WIDTH), 0)[None].broadcast_to(ROWS, WIDTH)
        result = result * 2.0**SHRUNK + offset
        if alpha is None:
            tl.store(out + (slot * PARTS + part) * OUTPUTS + outputs, result, (slot >= 0) & (outputs < OUTPUTS))
        else:
            pairs = block * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
            result = swiglu_fn(result, alpha, limit)
            tl.store(out + slot * (OUTPUTS // 2) + pairs, result, (slot >= 0) & (pairs < OUTPUTS // 2))
            if table is not None:
                tl.debug_barrier()
                tl.atomic_add(table + group * _ENTRY + _DONE, WIDTH, sem="release")


def table_shape(slots: int, experts: int) -> tuple[int, int]:
    """An entry for each group that there can be."""
    return min(slots, experts) + max(0, slots - experts) // _ROWS.value, _ENTRY.value


def fill(table: torch.Tensor, ids: torch.Tensor, experts: int) -> torch.Tensor:
    """Sort the slots into groups, each of up to `_ROWS` slots of one expert. -1 stands for no slot, or no expert."""
    _fill[(len(table),)](table, ids, ids.numel(), experts, max(32, triton.next_power_of_2(ids.numel())))
    return table


def product(
    x: torch.Tensor,
    ids: torch.Tensor,
    table: torch.Tensor | None,
    projection: Projection,
    out: torch.Tensor,
    tuning: Tuning,
    swiglu: tuple[float, float | None] | None = None,
) -> None:
    """Each slot's row of x times its expert, plus the bias: in parts that add up, or through `swiglu`.

    Without `swiglu` this is a layer's second product, and is launched before the first has ended. Given the
    `table` that `fill` has just filled, each of its groups starts as soon as the first product has done that group.
    Without a table, each slot is a group.
    """
    slots, (experts, outputs) = ids.numel(), projection.bias.shape
    grid = tuning.parts, triton.cdiv(outputs, tuning.width), slots if table is None else len(table)
    weights = projection.weight.view(torch.int16), projection.scales, projection.bias
    _product[grid](
        *(x, ids, table, *weights, out, *(each.stride(0) for each in weights), *(swiglu or (None, None))),
        *(experts, slots // len(x), outputs, x.shape[1]),
        *(tuning.width, tuning.step, tuning.parts, 1 + tuning.folded),
        num_warps=WARPS,
        num_stages=tuning.stages,
        launch_pdl=swiglu is None or table is not None,
    )
