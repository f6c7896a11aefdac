"""A Gluon kernel for either product, of E5M2 weights by E4M3 rows. Gluon is Triton with explicit layouts and barriers.

Each multiprocessor runs one block, which takes tile after tile. One warp copies operands into a ring of stages in
shared memory. Each *warp group* of four others unpacks the weights of 64 outputs, and multiplies them by the rows.
The groups do not wait for one another, so the tensor cores serve one while another unpacks or stores.

`humming-kernels` multiplies about as fast, but from a layout of its own, which small steps and training could not read.
The sums stay in the tensor cores, which keep about 14 bits of them. That loses far less than rounding the rows does.
"""

import math
from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from bridge.kernels.fp8.activations import LARGEST
from bridge.kernels.fp8.weights import SIDE, exponent_offsets, output_scales, unpack
from bridge.kernels.small.product import Swiglu
from bridge.kernels.sort import Tiles, read_tile
from bridge.kernels.tuning import Fp8Tuning
from bridge.spec import Projection

_STEP = gl.constexpr(2 * SIDE.value)  # Inputs in a stage.
_GROUPS = gl.constexpr(3)  # Of warps that multiply. Two were no faster, and four lack registers.
_MOST_BOX_ROWS = 256  # A box is what the copy engine moves at a time.
_ROW_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
_WEIGHT_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32)
_RESULT_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_ACTIVATION_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))

_LOWEST_LOGIT = gl.constexpr(-20.0)  # Its sigmoid rounds to zero. Minus infinity would give NaN.


class Operand(NamedTuple):
    """Sorted rows in E4M3, in the order of `in_thread_order`."""

    values: torch.Tensor  # As `activations.shape` pads it.
    row_scales: torch.Tensor | None = None  # What restores each row of the first product.
    scale: float = 1.0  # What restores all rows of the second.


def activation_scale(limit: float) -> float:
    """Return the scale of the first product's results. SwiGLU's limit bounds them, so it need not be measured."""
    return limit * (limit + 1) / LARGEST.value


def product(
    tiles: Tiles,
    tuning: Fp8Tuning,
    x: Operand,
    projection: Projection[torch.Tensor],
    largest_exponents: torch.Tensor,
    out: torch.Tensor,
    swiglu: Swiglu | None = None,
) -> None:
    """Write the tiles' rows of `out`: with `swiglu` the values of the next `Operand`, and otherwise bfloat16."""
    assert projection.scales is not None and tiles.height == tuning.heights[-1]
    experts, outputs = projection.bias.shape
    inputs = projection.weight.shape[2] // 2
    rows = x.values.view(torch.float8_e4m3fn)
    box = math.gcd(_MOST_BOX_ROWS, *tuning.heights)

    _fp8_product[(torch.cuda.get_device_properties(out.device).multi_processor_count,)](
        x=TensorDescriptor(rows, [len(rows), inputs], rows.stride(), [box, _STEP.value], _ROW_LAYOUT.value),
        codes=_lines_of(projection.weight, [16, 64]),
        scales=_lines_of(projection.scales, [4, 32]),
        table=tiles.table,
        tile_count=tiles.order.first_tall_tile[experts:],
        first_row=tiles.order.first_row,
        largest=largest_exponents,
        row_scales=x.row_scales,
        bias=projection.bias,
        out=out.view(torch.float8_e4m3fn) if swiglu else out,
        PLAN=_Plan(
            inputs=inputs,
            outputs=outputs,
            out_stride=out.stride(0),
            x_scale=x.scale,
            alpha=swiglu and swiglu.alpha,
            limit=swiglu and swiglu.limit,
            out_scale=activation_scale(swiglu.limit) if swiglu and swiglu.limit else None,
            heights=(0, *tuning.heights),
            height=tiles.height,
            box=box,
            blocks=triton.cdiv(outputs, _GROUPS.value * SIDE.value),
            stages=tuning.stages,
        ),
        num_warps=4,
    )


def _lines_of(array: torch.Tensor, box: list[int]) -> TensorDescriptor:
    """Describe the stored lines of all experts to the copy engine, as one matrix of words."""
    words = array.view(torch.int32)
    experts, lines, length = words.shape
    return TensorDescriptor(words, [experts * lines, length], [length, 1], box, _WEIGHT_LAYOUT)


class _Plan(NamedTuple):
    """Everything that the kernel knows when it is compiled."""

    inputs: int
    outputs: int
    out_stride: int
    x_scale: float
    alpha: float | None
    limit: float | None
    out_scale: float | None
    heights: tuple[int, ...]  # From zero up.
    height: int  # The tallest.
    box: int  # Rows of x in one copy.
    blocks: int  # Of outputs, for each tile.
    stages: int


@gluon.jit
def _fp8_product(x, codes, scales, table, tile_count, first_row, largest, row_scales, bias, out, PLAN: gl.constexpr):
    x_ring = gl.allocate_shared_memory(x.dtype, [PLAN.stages * PLAN.height // PLAN.box, PLAN.box, _STEP], x.layout)
    code_ring = gl.allocate_shared_memory(gl.int32, [PLAN.stages * _GROUPS, 16, 64], codes.layout)
    scale_ring = gl.allocate_shared_memory(gl.int32, [PLAN.stages * _GROUPS, 4, 32], scales.layout)
    filled = gl.allocate_shared_memory(gl.int64, [PLAN.stages, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [PLAN.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(PLAN.stages)):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(freed.index(stage), count=_GROUPS)
    hopper.fence_async_shared()

    ring = (x_ring, code_ring, scale_ring, filled, freed)
    work = (table, first_row, gl.load(tile_count) * PLAN.blocks)
    results = (largest, largest if row_scales is None else row_scales, bias, out)
    gl.warp_specialize(
        [
            (_compute, (ring, work, results, 0, PLAN)),
            (_compute, (ring, work, results, 1, PLAN)),
            (_compute, (ring, work, results, 2, PLAN)),
            (_copy, (ring, work, x, codes, scales, PLAN)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[160, 160, 32],
    )


@gluon.jit
def _read_work(work, index, PLAN: gl.constexpr):
    """Return the expert, the first row, the end of the rows and the block of outputs of one piece of work."""
    table, first_row, _ = work
    expert, first, expert_end = read_tile(gl.load(table + index // PLAN.blocks), first_row, PLAN.height)
    return expert.to(gl.int32), first, gl.minimum(expert_end, first + PLAN.height), index % PLAN.blocks


@gluon.jit
def _advance(stage, phase, PLAN: gl.constexpr):
    """Return the ring's next stage, and the phase of its barriers, which flips at each turn of the ring."""
    is_last = stage == PLAN.stages - 1
    return gl.where(is_last, 0, stage + 1), gl.where(is_last, 1 - phase, phase)


@gluon.jit
def _copy(ring, work, x, codes, scales, PLAN: gl.constexpr):
    """Fill each stage once every group has freed it. Whatever lies past an array's end arrives as zeros."""
    x_ring, code_ring, scale_ring, filled, freed = ring
    BOXES: gl.constexpr = PLAN.height // PLAN.box
    WEIGHT_BYTES: gl.constexpr = _GROUPS * (codes.block_type.nbytes + scales.block_type.nbytes)
    SCALE_LINES: gl.constexpr = triton.cdiv(PLAN.outputs, 2 * SIDE) * 4

    stage = 0
    phase = 1  # A new barrier counts as having ended this phase, so the first turn does not wait.
    for index in range(gl.program_id(0), work[2], gl.num_programs(0)):
        expert, first, end, block = _read_work(work, index, PLAN)
        boxes = (end - first + PLAN.box - 1) // PLAN.box
        for step in range(triton.cdiv(PLAN.inputs, _STEP)):
            mbarrier.wait(freed.index(stage), phase)
            barrier = filled.index(stage)
            for count in gl.static_range(1, BOXES + 1):
                mbarrier.expect(barrier, WEIGHT_BYTES + count * x.block_type.nbytes, pred=boxes == count)

            for group in gl.static_range(_GROUPS):
                own_block = block * _GROUPS + group
                slot = stage * _GROUPS + group
                code_start = [expert * (PLAN.outputs // 4) + own_block * 16, step * 64]
                tma.async_copy_global_to_shared(codes, code_start, barrier, code_ring.index(slot))
                # Scales alternate between two blocks in runs of 8 words, so this block's are the first and the third.
                scale_start = [expert * SCALE_LINES + own_block // 2 * 4, step * 32 + own_block % 2 * 8]
                tma.async_copy_global_to_shared(scales, scale_start, barrier, scale_ring.index(slot))
            for box in gl.static_range(BOXES):
                x_start = [first + box * PLAN.box, step * _STEP]
                tma.async_copy_global_to_shared(x, x_start, barrier, x_ring.index(stage * BOXES + box), box < boxes)
            stage, phase = _advance(stage, phase, PLAN)


@gluon.jit
def _compute(ring, work, results, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Compute one group's 64 outputs of each piece of work, at the least height that holds its rows."""
    stage = 0
    phase = 0
    for index in range(gl.program_id(0), work[2], gl.num_programs(0)):
        expert, first, end, block = _read_work(work, index, PLAN)
        output = (block * _GROUPS + GROUP) * SIDE
        # A group past the last output keeps the ring turning, and stores nothing.
        end_stored = gl.where(output < PLAN.outputs, end, first)
        output = gl.minimum(output, PLAN.outputs - SIDE)
        offsets = exponent_offsets(results[0] + expert * PLAN.outputs + output)

        for kind in gl.static_range(1, len(PLAN.heights)):
            if (end - first > PLAN.heights[kind - 1]) & (end - first <= PLAN.heights[kind]):
                totals, stage, phase = _multiply(ring, stage, phase, offsets, PLAN.heights[kind], GROUP, PLAN)
                _store(results, totals, expert, first, end_stored, output, PLAN)


@gluon.jit
def _zeros(ROWS: gl.constexpr):
    return gl.zeros([SIDE, ROWS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32]))


@gluon.jit
def _multiply(ring, stage, phase, offsets, HEIGHT: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Return the sums [64 outputs, rows] of a tile in one or two parts, each with a power of two of rows."""
    _, _, _, filled, _ = ring
    MAIN: gl.constexpr = triton.next_power_of_2(HEIGHT + 1) // 2
    totals = (_zeros(MAIN),) if HEIGHT == MAIN else (_zeros(MAIN), _zeros(HEIGHT - MAIN))

    for _step in range(PLAN.inputs // _STEP):
        mbarrier.wait(filled.index(stage), phase)
        totals = _add_stage(totals, ring, stage, offsets, 2, GROUP, PLAN)
        stage, phase = _advance(stage, phase, PLAN)
    if PLAN.inputs % _STEP:
        mbarrier.wait(filled.index(stage), phase)
        totals = _add_stage(totals, ring, stage, offsets, 1, GROUP, PLAN)
        stage, phase = _advance(stage, phase, PLAN)
    return totals, stage, phase


@gluon.jit
def _add_stage(totals, ring, stage, offsets, HALVES: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    x_ring, code_ring, scale_ring, _, freed = ring
    slot = stage * _GROUPS + GROUP
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, totals[0].type.layout, 4)
    box = stage * (PLAN.height // PLAN.box)
    sums = totals
    for half in gl.static_range(HALVES):
        scales = scale_ring.index(slot).slice(16 * half, 8, dim=1)
        codes = code_ring.index(slot).slice(32 * half, 32, dim=1)
        weights = unpack(codes, scales, offsets, LAYOUT)
        main = _add_part(sums[0], weights, x_ring.index(box), half, totals[0].type)
        if len(totals) == 1:
            sums = (main,)
        else:
            rest = x_ring.index(box + totals[0].shape[1] // PLAN.box)
            sums = (main, _add_part(sums[1], weights, rest, half, totals[1].type))
    done = hopper.warpgroup_mma_wait(0, deps=sums)
    gl.thread_barrier()  # One thread frees the stage for all four warps.
    mbarrier.arrive(freed.index(stage))
    return (done,) if len(totals) == 1 else done


@gluon.jit
def _add_part(total, weights, first_box, HALF: gl.constexpr, TYPE: gl.constexpr):
    """Start the tensor cores on one half of a stage, for rows whose boxes follow one another from `first_box` on."""
    rows = first_box._reinterpret(gl.float8e4nv, [TYPE.shape[1], _STEP], _ROW_LAYOUT)
    own_weights = gl.convert_layout(weights, gl.DotOperandLayout(0, TYPE.layout, 4), assert_trivial=True)
    return hopper.warpgroup_mma(own_weights, rows.slice(HALF * SIDE, SIDE, dim=1).permute((1, 0)), total, is_async=True)


@gluon.jit
def _store(results, totals, expert, first, end, output, PLAN: gl.constexpr):
    largest, row_scales, bias, out = results
    outputs = gl.arange(0, SIDE, gl.SliceLayout(0, _RESULT_LAYOUT))
    if PLAN.alpha is not None:
        # These are the gates and ups of the activations that `in_thread_order` puts at each place.
        outputs = outputs // 32 * 32 + outputs // 4 % 2 * 16 + outputs // 8 % 4 * 4 + outputs % 4
    outputs += expert * PLAN.outputs + output
    own_scales = output_scales(gl.load(largest + outputs))[None, :] * PLAN.x_scale
    own_bias = gl.load(bias + outputs)[None, :]

    for part in gl.static_range(len(totals)):
        start = first + part * totals[0].shape[1]
        _store_part(totals[part], row_scales, own_scales, own_bias, out, start, end, output, PLAN)


@gluon.jit
def _store_part(total, row_scales, own_scales, own_bias, out, first, end, output, PLAN: gl.constexpr):
    ROWS: gl.constexpr = total.shape[1]
    if ROWS > SIDE:  # Halves need fewer registers, and less shared memory.
        lower, upper = total.reshape(SIDE, 2, ROWS // 2).permute(0, 2, 1).split()
        _store_part(lower, row_scales, own_scales, own_bias, out, first, end, output, PLAN)
        _store_part(upper, row_scales, own_scales, own_bias, out, first + ROWS // 2, end, output, PLAN)
    elif PLAN.alpha is None:
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, _RESULT_LAYOUT))[:, None]
        columns = output + gl.arange(0, SIDE, gl.SliceLayout(0, _RESULT_LAYOUT))[None, :]
        sums = gl.convert_layout(total.to(gl.bfloat16).permute(1, 0), _RESULT_LAYOUT).to(gl.float32)
        gl.store(out + rows.to(gl.int64) * PLAN.out_stride + columns, sums * own_scales + own_bias, mask=rows < end)
    else:
        rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, _RESULT_LAYOUT))[:, None]
        x_scales = gl.load(row_scales + rows, mask=rows < end, other=0.0)
        by_thread = total.to(gl.bfloat16).permute(1, 0).reshape(ROWS, 2, 2, 4, 4).permute(0, 1, 3, 2, 4)
        sums = gl.convert_layout(by_thread.reshape(ROWS, SIDE), _RESULT_LAYOUT).to(gl.float32)
        activations = _swiglu(sums * x_scales * own_scales + own_bias, PLAN).to(gl.float8e4nv)

        own_rows = first + gl.arange(0, ROWS, gl.SliceLayout(1, _ACTIVATION_LAYOUT))[:, None]
        columns = output // 2 + gl.arange(0, SIDE // 2, gl.SliceLayout(0, _ACTIVATION_LAYOUT))[None, :]
        pointers = out + own_rows.to(gl.int64) * PLAN.out_stride + columns
        gl.store(pointers, gl.convert_layout(activations, _ACTIVATION_LAYOUT, assert_trivial=True), mask=own_rows < end)


@gluon.jit
def _swiglu(gate_up, PLAN: gl.constexpr):
    """Return the activations over their scale. The sigmoid is one instruction, since it need only be right for FP8."""
    gate, up = gate_up.reshape(gate_up.shape[0], SIDE // 2, 2).split()
    gate = gl.minimum(gl.maximum(gate, _LOWEST_LOGIT / PLAN.alpha), PLAN.limit)
    up = gl.minimum(gl.maximum(up, -PLAN.limit), PLAN.limit)
    tanh = gl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=r,r", [gate * (PLAN.alpha / 2)], gl.float32, is_pure=True, pack=1
    )
    HALF: gl.constexpr = 0.5 / PLAN.out_scale
    return (gate * tanh + gate) * (up * HALF + HALF)
