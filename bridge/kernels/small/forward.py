"""The experts for a few tokens on Hopper: group the pairs by expert, multiply twice, and sum each token's pairs.

With few tokens, `matmul_ogs` waits on its launches and on unpacking. These kernels read the same layout, but unpack it
in fewer instructions, and each starts while the one before it is still running.
"""

from typing import Generic, NamedTuple

import jax
import numpy as np
import torch

from bridge.kernels import tuning
from bridge.kernels.small import adapter, groups
from bridge.kernels.small.product import Swiglu, product
from bridge.kernels.sum_pairs import sum_pairs
from bridge.spec import Array, MoeSpec, Projection, Routed, Weights


class Scratch(NamedTuple, Generic[Array]):
    activations: Array  # [pairs, intermediate]
    results: Array  # float32 [pairs, parts, hidden]
    table: Array | None  # Of the groups.
    gate_up_narrow: Array | None  # For an adapter: see `adapter`.
    down_narrow: Array | None


def scratch(spec: MoeSpec) -> Scratch[jax.ShapeDtypeStruct]:
    parts = tuning.for_small_batch(spec).down.parts
    return Scratch(
        activations=jax.ShapeDtypeStruct((spec.pairs, spec.intermediate), spec.dtype),
        results=jax.ShapeDtypeStruct((spec.pairs, parts, spec.hidden), np.float32),
        # One token's experts all finish together, so a table would only cost a launch.
        table=None if tuning.is_one_token(spec) else groups.table_shape(spec.pairs, spec.experts),
        gate_up_narrow=adapter.shape(spec, spec.gate_up_rank) if spec.gate_up_rank else None,
        down_narrow=adapter.shape(spec, spec.down_rank) if spec.down_rank else None,
    )


def run(
    spec: MoeSpec,
    tokens: Routed[torch.Tensor],
    weights: Weights[torch.Tensor],
    out: torch.Tensor,
    scratch: Scratch[torch.Tensor],
) -> None:
    activations, results, table, gate_up_narrow, down_narrow = scratch
    tunings = tuning.for_small_batch(spec)
    swiglu = Swiglu(spec.alpha, spec.limit)

    def begin_adapter(projection: Projection[torch.Tensor], x: torch.Tensor, between: torch.Tensor | None) -> None:
        if projection.adapter is not None:
            assert between is not None and table is not None
            adapter.fill(between, x, projection.adapter.a, tokens, table)

    if table is not None:
        groups.fill(table, tokens.ids, spec.experts)

    begin_adapter(weights.gate_up, tokens.x, gate_up_narrow)
    product(tokens.x, tokens.ids, table, weights.gate_up, gate_up_narrow, activations, tunings.gate_up, swiglu)

    begin_adapter(weights.down, activations, down_narrow)
    product(activations, tokens.ids, table, weights.down, down_narrow, results, tunings.down)

    sum_pairs(results, None, tokens, spec.experts, out, early=True)
