"""The experts' backward pass on a GPU: grouped products over the sorted rows. Nothing waits for the host.

A name that starts with `d_` is the gradient of what follows. Every row's gradients are computed as if its gate were 1,
since the gate's own gradient needs them so. The gate is applied last, where rows are summed.
"""

import math
from typing import Generic, NamedTuple

import jax
import numpy as np
import torch

from bridge.kernels import sort, tuning
from bridge.kernels.backward.outer_products import outer_products
from bridge.kernels.backward.product import Change, Matrices, multiply
from bridge.kernels.backward.swiglu_gradients import swiglu_gradients
from bridge.kernels.family import GpuFamily
from bridge.kernels.mxfp4.layout import OgsLayout
from bridge.kernels.sort import Rows
from bridge.kernels.sum_pairs import sum_pairs
from bridge.spec import Adapters, Array, LowRank, MoeSpec, Projection, Routed, Weights


class Scratch(NamedTuple, Generic[Array]):
    gate_up: Array  # [rows, 2 * intermediate], and then its gradient.
    activations: Array  # [rows, intermediate]: their gradient, and then they themselves.
    d_rows: Array  # [rows, hidden]
    d_gates: Array  # float32 [tokens, top_k]
    narrow: Array | None  # What lies between an adapter's two matrices, for one product at a time.
    unpacked: Array | None  # One matrix of every expert at a time.
    order: sort.Sorted[Array]


def scratch(spec: MoeSpec, family: GpuFamily) -> Scratch[jax.ShapeDtypeStruct]:
    if spec.masks_adapters:
        raise NotImplementedError("on the ogs backend, adapters that each token chooses have no gradient")

    def values(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, spec.dtype)

    unpacks = spec.layout == "ogs" and not tuning.reads_packed(spec, family)
    return Scratch(
        gate_up=values(spec.pairs, 2 * spec.intermediate),
        activations=values(spec.pairs, spec.intermediate),
        d_rows=values(spec.pairs, spec.hidden),
        d_gates=jax.ShapeDtypeStruct((spec.tokens, spec.top_k), np.float32),
        narrow=values(spec.pairs, spec.adapter_rank) if spec.adapter_rank else None,
        unpacked=values(spec.experts, 2 * spec.intermediate, spec.hidden) if unpacks else None,
        order=sort.sorted_shapes(spec.pairs, spec.experts, (tuning.usual_height(spec),)),
    )


class GroupedBackward:
    """Back from `d_out` to the input of SwiGLU, as `ReferenceBackward` goes."""

    def __init__(
        self,
        spec: MoeSpec,
        layout: OgsLayout,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        d_out: torch.Tensor,
        scratch: Scratch[torch.Tensor],
    ) -> None:
        self._spec = spec
        self._layout = layout
        self._tokens = tokens
        self._weights = weights
        self._scratch = scratch
        self._tuning = tuning.for_backward(spec, layout.family)

        order = scratch.order
        height = tuning.usual_height(spec)
        sort.sort_by_expert(tokens.ids, (height,), order)
        self._tiles = sort.Tiles(order, order.tall_tiles, height)

        self._x = Rows(tokens.x, spec.top_k)
        self._d_out = Rows(d_out, spec.top_k)
        down = self._matrices(weights.down, spec.intermediate)
        self._back_through(weights.down, down, self._d_out, scratch.activations)
        self._gate_up = self._matrices(weights.gate_up, spec.hidden)
        self._recompute_gate_up()

        swiglu_gradients(
            spec,
            tokens.ids,
            order.row_of_pair,
            d_out,
            weights.down.bias,
            scratch.gate_up,
            scratch.activations,
            scratch.d_gates,
        )
        self._d_gate_up = Rows(scratch.gate_up)
        self._activations = Rows(scratch.activations)

    def to_x(self, d_x: torch.Tensor) -> None:
        d_rows = self._scratch.d_rows
        self._back_through(self._weights.gate_up, self._gate_up, self._d_gate_up, d_rows)
        sum_pairs(d_rows[:, None], self._tiles.order.row_of_pair, self._tokens, self._spec.experts, d_x, early=False)

    def to_gates(self) -> torch.Tensor:
        return self._scratch.d_gates

    def to_weights(self, d_weights: Weights[torch.Tensor]) -> None:
        self._to_projection(d_weights.gate_up, self._x, self._d_gate_up)
        self._to_projection(d_weights.down, self._activations, self._d_out)

    def to_adapters(self, d_adapters: Adapters[torch.Tensor]) -> None:
        adapters = self._weights.adapters
        if adapters.gate_up and d_adapters.gate_up:
            self._to_adapter(adapters.gate_up, d_adapters.gate_up, self._x, self._d_gate_up)
        if adapters.down and d_adapters.down:
            self._to_adapter(adapters.down, d_adapters.down, self._activations, self._d_out)

    def _matrices(self, projection: Projection[torch.Tensor], inputs: int) -> Matrices:
        """As the products read them. If they are unpacked, they take the place of the other projection's."""
        if self._scratch.unpacked is None:
            return Matrices(projection.weight, projection.scales)

        assert projection.scales is not None
        unpacked = _first(self._scratch.unpacked, *projection.bias.shape, inputs)
        self._layout.unpack(unpacked, projection.weight, projection.scales)
        return Matrices(unpacked.mT)

    def _recompute_gate_up(self) -> None:
        _, _, bias, adapter = self._weights.gate_up
        change = Change(self._narrow(self._x, adapter.a), adapter.b) if adapter else None
        out = self._scratch.gate_up
        multiply(self._tiles, self._tuning, self._x, self._gate_up, out, bias, change, self._spec.limit)

    def _back_through(
        self, projection: Projection[torch.Tensor], matrices: Matrices, d_outputs: Rows, d_inputs: torch.Tensor
    ) -> None:
        adapter = projection.adapter
        change = Change(self._narrow(d_outputs, adapter.b.mT), adapter.a.mT) if adapter else None
        multiply(self._tiles, self._tuning, d_outputs, matrices.transposed(), d_inputs, change=change)

    def _to_projection(self, d_projection: Projection[torch.Tensor], inputs: Rows, d_outputs: Rows) -> None:
        self._sum_rows(d_outputs, None, d_projection.bias[..., None])
        if d_projection.weight is not None:
            self._sum_rows(inputs, d_outputs, d_projection.weight)

    def _to_adapter(
        self, adapter: LowRank[torch.Tensor], d_adapter: LowRank[torch.Tensor], inputs: Rows, d_outputs: Rows
    ) -> None:
        self._sum_rows(inputs, Rows(self._narrow(d_outputs, adapter.b.mT)), d_adapter.a)
        self._sum_rows(d_outputs, Rows(self._narrow(inputs, adapter.a)), d_adapter.b.mT)

    def _narrow(self, rows: Rows, matrices: torch.Tensor) -> torch.Tensor:
        """[rows, rank], which holds until the next call."""
        assert self._scratch.narrow is not None
        narrow = _first(self._scratch.narrow, self._spec.pairs, matrices.shape[2])
        multiply(self._tiles, tuning.for_adapter(self._spec), rows, Matrices(matrices), narrow)
        return narrow

    def _sum_rows(self, left: Rows, right: Rows | None, out: torch.Tensor) -> None:
        outer_products(self._tiles.order, self._tokens.gates, left, right, out)


def _first(buffer: torch.Tensor, *shape: int) -> torch.Tensor:
    """The beginning of a buffer's memory, in this shape."""
    return buffer.view(-1)[: math.prod(shape)].view(shape)
