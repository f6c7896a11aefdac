"""Which GPU kernels run a call, and with what tiles. The sizes were measured on an H100.

A *tile* is the part of a product that one block of threads computes: some rows of one expert, by some outputs.
"""

from typing import NamedTuple

import triton

from bridge.kernels.family import GpuFamily
from bridge.spec import MoeSpec

FITTED_TILE = 96  # The most rows in a tile of `large.product`. With 128, it would run out of registers.

_MOST_SMALL_BATCH_PAIRS = 384  # Up to here, the kernels of `small` are faster than `matmul_ogs`.
_MOST_SMALL_BATCH_ROWS = 8  # And beyond, while the mean expert of a lone rank has up to this many.
_SHORTEST_TILE = 16
_TALLEST_TILE = 128
_TALLEST_TRANSPOSED_TILE = 64  # Up to here, Blackwell's kernel multiplies the weights by the rows.
_ROOM_ABOVE_MEAN = 1.5
_FITTED_ROWS = (44, 84)  # Of the mean expert. In this range, `large.product` is faster than `matmul_ogs`.
_MOST_ROWS_FOR_SHORT_FP8_TILES = 80  # Of the mean expert.
_FEWEST_ROWS_TO_UNPACK = 512  # Of the mean expert. From here on, unpacking it once pays for writing it out.
_MOST_PAIRS_FOR_SHORT_TILES = 2**15 * _SHORTEST_TILE  # A tile's index within its expert has 15 bits.


class ProductTuning(NamedTuple):
    """For one product of a small batch."""

    width: int  # Outputs in a tile: 128, or 64 for the first product of one token.
    step: int  # Inputs that a tile takes at a time.
    stages: int  # Steps whose loads are in flight at once.
    parts: int = 1  # Into which the inputs are split, each for a tile of its own.
    rows: int = 16  # In a tile. One token can take 8, for which the tensor cores get the inputs in another order.


class SmallBatchTuning(NamedTuple):
    gate_up: ProductTuning
    down: ProductTuning


class GroupedTuning(NamedTuple):
    """For a product of the backward pass."""

    width: int  # Outputs in a tile.
    step: int
    stages: int
    warps: int


class Fp8Tuning(NamedTuple):
    """For both products with FP8 activations."""

    heights: tuple[int, ...]  # That a tile can take, the tallest last. Each is 32 times one power of two, or two.
    stages: int


def is_small_batch(spec: MoeSpec, family: GpuFamily) -> bool:
    return _has_hopper_layout(spec, family) and spec.pairs <= most_small_batch_pairs(spec.experts, spec.ranks)


def most_small_batch_pairs(experts: int, ranks: int = 1) -> int:
    if ranks > 1:
        return _MOST_SMALL_BATCH_PAIRS
    return max(_MOST_SMALL_BATCH_PAIRS, _MOST_SMALL_BATCH_ROWS * experts)


def is_one_token(spec: MoeSpec) -> bool:
    """Whether a small batch takes the kernels for one token, which take no adapter."""
    return spec.tokens == 1 and not spec.adapter_rank


def for_small_batch(spec: MoeSpec) -> SmallBatchTuning:
    if spec.batch_invariant:  # Folds, parts and shorter tiles would change the order of the sums.
        whole = ProductTuning(width=128, step=128, stages=5)
        return SmallBatchTuning(gate_up=whole, down=whole)
    if is_one_token(spec):
        return SmallBatchTuning(
            gate_up=ProductTuning(width=64, step=256, stages=4, rows=8),
            down=ProductTuning(width=128, step=128, stages=3, parts=4, rows=8),
        )

    # The fewer experts this rank can expect to run, the more parts it takes to fill the card.
    busy_experts = min(spec.experts, spec.pairs / spec.ranks)
    if busy_experts <= 8:
        stages = 4
        parts = 4
    else:
        stages = 5
        parts = 2 if busy_experts <= 16 else 1
    return SmallBatchTuning(
        gate_up=ProductTuning(width=128, step=128, stages=stages),
        down=ProductTuning(width=128, step=128, stages=stages, parts=parts),
    )


def fits_tiles(spec: MoeSpec, family: GpuFamily) -> bool:
    """Whether a large batch takes the kernel of `large.product`, which takes no adapter."""
    fewest, most = _FITTED_ROWS
    return _has_hopper_layout(spec, family) and not spec.adapter_rank and fewest <= _mean_rows(spec) <= most


def tile_heights(spec: MoeSpec, family: GpuFamily) -> tuple[int, ...]:
    """The rows in each kind of tile for a large batch, the tallest first."""
    if fits_tiles(spec, family):
        return (FITTED_TILE,)

    tallest = usual_height(spec)
    if not _has_hopper_layout(spec, family) or spec.pairs > _MOST_PAIRS_FOR_SHORT_TILES:
        return (tallest,)

    # A tile's empty rows cost as much as full ones, so an expert's last rows go into a shorter tile.
    heights = (tallest, tallest // 2, tallest // 4)
    return tuple(height for height in heights if height >= _SHORTEST_TILE)


def usual_height(spec: MoeSpec) -> int:
    """Every tile unpacks its expert again, so one tile should hold all the rows of most experts."""
    rows = int(_ROOM_ABOVE_MEAN * _mean_rows(spec))
    return min(_TALLEST_TILE, max(_SHORTEST_TILE, triton.next_power_of_2(rows)))


def matmul_options(spec: MoeSpec, family: GpuFamily, height: int) -> dict[str, int | bool]:
    """What `matmul_ogs` may not choose for itself, by the names of its own options."""
    # Splitting the inputs would allocate. So does the persistent kernel, but Blackwell has no other for MXFP4.
    is_persistent = spec.layout == "ogs" and family is GpuFamily.BLACKWELL
    options = {"block_m": height, "split_k": 1, "is_persistent": is_persistent}

    if _has_hopper_layout(spec, family):
        # Two blocks with tall tiles fit one multiprocessor only with three stages.
        options["num_stages"] = 3 if height >= 64 else 4
    if is_persistent and height <= _TALLEST_TRANSPOSED_TILE:
        # The library would write the tile in pieces, to save shared memory, but it cuts a transposed one the wrong way.
        options["epilogue_subtile"] = 1
    return options


def for_fp8(spec: MoeSpec) -> Fp8Tuning:
    if _mean_rows(spec) <= _MOST_ROWS_FOR_SHORT_FP8_TILES:
        return Fp8Tuning(heights=(32, 64, 96), stages=7)
    return Fp8Tuning(heights=(64, 128, 160, 192), stages=5)


def for_backward(spec: MoeSpec, family: GpuFamily) -> GroupedTuning:
    if spec.dtype.name == "float32":  # Without tensor cores.
        return GroupedTuning(width=64, step=16, stages=2, warps=8)
    if reads_packed(spec, family):
        return GroupedTuning(width=128, step=128, stages=3, warps=4)
    if family is GpuFamily.HOPPER and usual_height(spec) == _TALLEST_TILE:
        return GroupedTuning(width=256, step=64, stages=4, warps=8)
    return GroupedTuning(width=128, step=64, stages=3, warps=4)  # It fits the smallest shared memory, of 99 KiB.


def for_adapter(spec: MoeSpec) -> GroupedTuning:
    """For a product of the backward pass whose outputs are an adapter's rank."""
    width = min(64, max(16, triton.next_power_of_2(spec.adapter_rank)))
    return GroupedTuning(width=width, step=128 // spec.dtype.itemsize, stages=4, warps=4)


def reads_packed(spec: MoeSpec, family: GpuFamily) -> bool:
    """Whether the backward pass unpacks each tile as it multiplies. Otherwise it unpacks all the experts first."""
    return _has_hopper_layout(spec, family) and _mean_rows(spec) < _FEWEST_ROWS_TO_UNPACK


def _mean_rows(spec: MoeSpec) -> float:
    return spec.pairs / (spec.experts * spec.ranks)


def _has_hopper_layout(spec: MoeSpec, family: GpuFamily) -> bool:
    return spec.layout == "ogs" and family is GpuFamily.HOPPER
