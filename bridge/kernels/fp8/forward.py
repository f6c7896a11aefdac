"""The experts with FP8 activations: sort the pairs, round the tokens, multiply twice, and sum each token's pairs."""

from typing import Generic, NamedTuple

import jax
import numpy as np
import torch

from bridge.interop.streams import forked
from bridge.kernels import sort, tuning
from bridge.kernels.fp8 import activations
from bridge.kernels.fp8.product import Operand, activation_scale, product
from bridge.kernels.fp8.weights import find_largest_exponents
from bridge.kernels.small.product import Swiglu
from bridge.kernels.sum_pairs import sum_pairs
from bridge.spec import Array, MoeSpec, Routed, Weights

_LARGEST_LIMIT = 16  # SwiGLU's limit sets its results' scale. With a larger one, common values would round to zero.


class Scratch(NamedTuple, Generic[Array]):
    """A row is one pair, in the order of the experts."""

    x: Array  # E4M3 [rows, hidden]
    x_scales: Array  # float32 [rows]
    activations: Array  # E4M3 [rows, intermediate]
    results: Array  # [rows, 1, hidden]
    gate_up_exponents: Array  # int32 [experts, 2 * intermediate]: each output's largest scale.
    down_exponents: Array  # int32 [experts, hidden]
    order: sort.Sorted[Array]


def obstacle(spec: MoeSpec) -> str | None:
    """Return why a layer on Hopper cannot take FP8 activations, or None if it can."""
    if spec.layout != "ogs":
        return "needs experts in MXFP4, and these are dense"
    if spec.adapter_rank:
        return "cannot run with adapters on the experts"
    if spec.limit is None or not 0 < spec.limit <= _LARGEST_LIMIT or spec.alpha <= 0:
        return f"needs SwiGLU's limit in (0, {_LARGEST_LIMIT}] and its alpha above 0, not {spec.limit} and {spec.alpha}"
    return None


def scratch(spec: MoeSpec) -> Scratch[jax.ShapeDtypeStruct]:
    return Scratch(
        x=activations.shape(spec.pairs, spec.hidden),
        x_scales=jax.ShapeDtypeStruct((spec.pairs,), np.float32),
        activations=activations.shape(spec.pairs, spec.intermediate),
        results=jax.ShapeDtypeStruct((spec.pairs, 1, spec.hidden), spec.dtype),
        gate_up_exponents=jax.ShapeDtypeStruct((spec.experts, 2 * spec.intermediate), np.int32),
        down_exponents=jax.ShapeDtypeStruct((spec.experts, spec.hidden), np.int32),
        order=sort.sorted_shapes(spec.pairs, spec.experts, tuning.for_fp8(spec).heights[-1:]),
    )


def run(
    spec: MoeSpec,
    tokens: Routed[torch.Tensor],
    weights: Weights[torch.Tensor],
    out: torch.Tensor,
    scratch: Scratch[torch.Tensor],
) -> None:
    assert spec.limit is not None and weights.gate_up.scales is not None and weights.down.scales is not None
    sizes = tuning.for_fp8(spec)
    order = scratch.order
    tiles = sort.Tiles(order, order.tall_tiles, sizes.heights[-1])

    with forked(2) as (_, beside):
        # Finding these at every call hides behind the sort, and leaves nothing to renew when the weights change.
        with torch.cuda.stream(beside):
            find_largest_exponents(weights.gate_up.scales, scratch.gate_up_exponents)
            find_largest_exponents(weights.down.scales, scratch.down_exponents)
        sort.sort_by_expert(tokens.ids, (tiles.height,), order)
        activations.quantize(tokens, order.row_of_pair, spec.experts, scratch.x, scratch.x_scales)

    x = Operand(scratch.x, scratch.x_scales)
    between = Operand(scratch.activations, scale=activation_scale(spec.limit))
    swiglu = Swiglu(spec.alpha, spec.limit)
    product(tiles, sizes, x, weights.gate_up, scratch.gate_up_exponents, between.values, swiglu)
    product(tiles, sizes, between, weights.down, scratch.down_exponents, scratch.results)
    sum_pairs(scratch.results, order.row_of_pair, tokens, spec.experts, out, early=False)
