"""The experts for a few tokens on Hopper: group the pairs by expert, multiply twice, and sum each token's pairs.

With few tokens, `matmul_ogs` waits on its launches and on unpacking. These kernels read the same layout, but unpack it
in fewer instructions, and each starts while the one before it is still running.
"""

from typing import Generic, NamedTuple

import jax
import numpy as np
import torch

from bridge.kernels import groups, tuning
from bridge.kernels.product import Swiglu, product
from bridge.kernels.sum_pairs import sum_pairs
from bridge.spec import Array, MoeSpec, Routed, Weights


class Scratch(NamedTuple, Generic[Array]):
    activations: Array  # [pairs, intermediate]
    results: Array  # float32 [pairs, parts, hidden]
    table: Array | None  # Of the groups.


def scratch(spec: MoeSpec) -> Scratch[jax.ShapeDtypeStruct]:
    parts = tuning.for_small_batch(spec).down.parts
    return Scratch(
        activations=jax.ShapeDtypeStruct((spec.pairs, spec.intermediate), spec.dtype),
        results=jax.ShapeDtypeStruct((spec.pairs, parts, spec.hidden), np.float32),
        # One token's experts all finish together, so a table would only cost a launch.
        table=None if spec.tokens == 1 else groups.table_shape(spec.pairs, spec.experts),
    )


def run(
    spec: MoeSpec,
    tokens: Routed[torch.Tensor],
    weights: Weights[torch.Tensor],
    out: torch.Tensor,
    scratch: Scratch[torch.Tensor],
) -> None:
    activations, results, table = scratch
    tunings = tuning.for_small_batch(spec)
    swiglu = Swiglu(spec.alpha, spec.limit)

    if table is not None:
        groups.fill(table, tokens.ids, spec.experts)
    product(tokens.x, tokens.ids, table, weights.gate_up, activations, tunings.gate_up, swiglu)
    product(activations, tokens.ids, table, weights.down, results, tunings.down)
    sum_pairs(results, None, tokens, spec.experts, out, early=True)
