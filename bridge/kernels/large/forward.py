"""The experts for a large batch: sort the pairs by expert, multiply twice, and sum each token's pairs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

import jax
import torch
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.routing import ExptData, GatherIndx, RoutingData
from triton_kernels.swiglu import swiglu_fn

from bridge.interop.streams import forked
from bridge.kernels import sort, tuning
from bridge.kernels.family import GpuFamily
from bridge.kernels.large.adapter import adapt
from bridge.kernels.large.product import product
from bridge.kernels.mxfp4.layout import OgsLayout
from bridge.kernels.small.product import Swiglu
from bridge.kernels.sort import Rows
from bridge.kernels.sum_pairs import sum_pairs
from bridge.spec import Array, MoeSpec, Projection, Routed, Weights

_SWIGLU = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
_OPTIONS_LOCK = threading.Lock()  # `matmul_ogs` takes its options from a global.


class Scratch(NamedTuple, Generic[Array]):
    """A row is one pair, in the order of the experts."""

    gate_up: Array | None  # [rows, 2 * intermediate], only for an adapter, which must come before SwiGLU.
    activations: Array  # [rows, intermediate]
    results: Array  # [rows, parts, hidden]. An adapter's part is kept apart, since rounding the sum could lose it.
    order: sort.Sorted[Array]


def scratch(spec: MoeSpec, family: GpuFamily) -> Scratch[jax.ShapeDtypeStruct]:
    # Without an adapter it is not rounded, and so an adapter of zeros changes no bit only if it stays in float32.
    gate_up = jax.ShapeDtypeStruct(
        (spec.pairs, 2 * spec.intermediate), "float32" if spec.batch_invariant else spec.dtype
    )
    parts = 2 if spec.down_rank else 1
    return Scratch(
        gate_up=gate_up if spec.gate_up_rank else None,
        activations=jax.ShapeDtypeStruct((spec.pairs, spec.intermediate), spec.dtype),
        results=jax.ShapeDtypeStruct((spec.pairs, parts, spec.hidden), spec.dtype),
        order=sort.sorted_shapes(spec.pairs, spec.experts, tuning.tile_heights(spec, family)),
    )


def run(
    spec: MoeSpec,
    layout: OgsLayout,
    tokens: Routed[torch.Tensor],
    weights: Weights[torch.Tensor],
    out: torch.Tensor,
    scratch: Scratch[torch.Tensor],
) -> None:
    _, activations, results, order = scratch
    heights = tuning.tile_heights(spec, layout.family)
    sort.sort_by_expert(tokens.ids, heights, order)

    if tuning.fits_tiles(spec, layout.family):
        tiles = sort.Tiles(order, order.tall_tiles, heights[0])
        product(tiles, Rows(tokens.x, spec.top_k), weights.gate_up, activations, Swiglu(spec.alpha, spec.limit))
        product(tiles, Rows(activations), weights.down, results[:, 0])
    else:
        _multiply_with_ogs(spec, layout, tokens, weights, scratch)

    sum_pairs(results, order.row_of_pair, tokens, spec.experts, out, early=False)


def _multiply_with_ogs(
    spec: MoeSpec,
    layout: OgsLayout,
    tokens: Routed[torch.Tensor],
    weights: Weights[torch.Tensor],
    scratch: Scratch[torch.Tensor],
) -> None:
    gate_up, activations, results, order = scratch
    heights = tuning.tile_heights(spec, layout.family)
    tables = dict(zip(heights, (order.tall_tiles, *order.short_tiles), strict=True))
    routing = _routing(spec, tables, order)
    gather = GatherIndx(src_indx=order.pair_of_row, dst_indx=order.row_of_pair)
    swiglu = FusedActivation(_SWIGLU, fn_args=(spec.alpha, spec.limit), reduction_n=2)

    def first_product(tiles: sort.Tiles) -> None:
        if weights.gate_up.adapter is None:
            _matmul(tokens.x, weights.gate_up, layout, routing, activations, gather, swiglu)
        else:
            assert gate_up is not None
            _matmul(tokens.x, weights.gate_up, layout, routing, gate_up, gather)
            adapt(spec, tiles, tokens.x, weights.gate_up.adapter, tokens.adapter_mask, activations, gate_up)

    def second_product(tiles: sort.Tiles) -> None:
        _matmul(activations, weights.down, layout, routing, results[:, 0])
        if weights.down.adapter is not None:
            adapt(spec, tiles, activations, weights.down.adapter, tokens.adapter_mask, results[:, 1])

    # A row has the same tile in both products, so the heights can run side by side. Each fills the others' gaps.
    with forked(len(heights)) as streams:
        for height, stream in zip(heights, streams, strict=True):
            tiles = sort.Tiles(order, tables[height], height)
            # The options name the height, by which `matmul_ogs` picks its tiles from `routing`.
            with torch.cuda.stream(stream), _constrained(tuning.matmul_options(spec, layout.family, height)):
                first_product(tiles)
                second_product(tiles)


def _matmul(
    x: torch.Tensor,
    projection: Projection[torch.Tensor],
    layout: OgsLayout,
    routing: RoutingData,
    out: torch.Tensor,
    gather: GatherIndx | None = None,
    activation: FusedActivation | None = None,
) -> None:
    """`out[row] = activation(x[row] @ matrix + bias)`, with the row's expert. With `gather`, x has a row per token."""
    weight, scales, bias, _ = projection
    if scales is not None:
        weight, scales = layout.wrap(weight, scales, outputs=bias.shape[1], inputs=x.shape[1])

    matmul_ogs(
        x,
        weight,
        bias,
        routing,
        gather_indx=gather,
        precision_config=PrecisionConfig(weight_scale=scales, allow_tf32=False, out_dtype=out.dtype),
        fused_activation=activation,
        y=out[None],
    )


class _Routing(RoutingData):
    """Launches only as many tiles of each height as its table has."""

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        return len(self.expt_data.block_pid_map[block_m])


def _routing(spec: MoeSpec, tables: dict[int, torch.Tensor], order: sort.Sorted[torch.Tensor]) -> RoutingData:
    """`order`, by the names that `matmul_ogs` has for its fields. `tables` has the tiles of each height."""
    tiles = ExptData(
        hist=order.counts,
        token_offs_raw=order.first_row,
        # Only the persistent kernel reads this, and it runs with a single height.
        token_offs_pad=dict.fromkeys(tables, order.first_tall_tile),
        block_pid_map=tables,
    )
    return _Routing(
        gate_scal=None, expt_hist=order.counts, n_expts_tot=spec.experts, n_expts_act=spec.top_k, expt_data=tiles
    )


@contextmanager
def _constrained(options: dict[str, int | bool]) -> Iterator[None]:
    """Set the options of `matmul_ogs` for a block. The library has no public way to put the user's own back."""
    with _OPTIONS_LOCK:
        previous = opt_flags._opt_flags_constraints
        opt_flags._opt_flags_constraints = options
        try:
            yield
        finally:
            opt_flags._opt_flags_constraints = previous
