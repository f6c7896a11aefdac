"""The `ogs` backend: experts through `matmul_ogs`. Only this file and its kernels import `triton_kernels`."""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch
import triton
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.routing import ExptData, GatherIndx, RoutingData
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import FP4, Storage, Tensor, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

from bridge.interop.streams import forked
from bridge.kernels import mxfp4, reference, small_batch, sort
from bridge.kernels.small_batch import Tuning
from bridge.spec import MXFP4_GROUP, MoeSpec, Projection, Routed

CAPTURABLE = True

_ALIGN = 64  # Hopper's swizzle mixes this many inputs, so the kernel cannot mask a part of them.
_SCALE_ALIGN = 8  # The kernel reads swizzled scales unmasked, up to the end of its last block of inputs.
_FEW_SLOTS = 256  # Up to here, the kernels of `small_batch` are faster.
_MOST_SHORT_SLOTS = 2**19  # A short tile's index within its expert has 15 bits.
_SWIZZLED_AT_ONCE = 4
_FLAGS_LOCK = threading.Lock()  # `matmul_ogs` takes its options from a global.


def on_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def _swizzle(blocks: torch.Tensor, scales: torch.Tensor) -> tuple[Tensor, Tensor]:
    values, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    factors, factor_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=mxfp4.WARPS)
    scales = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % _SCALE_ALIGN))
    return (
        convert_layout(wrap_torch_tensor(blocks.flatten(-2).mT, dtype=FP4), values, **value_options),
        convert_layout(wrap_torch_tensor(scales.mT), factors, **factor_options),
    )


@functools.cache
def _templates(experts: int, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """The swizzled values and scales of one projection, with shapes and layouts but no data."""
    blocks = torch.empty((experts, outputs, inputs // MXFP4_GROUP, 16), dtype=torch.uint8, device="meta")
    return _swizzle(blocks, blocks[..., 0].contiguous())


def _stored(tensor: Tensor) -> torch.Tensor:
    """A swizzled tensor as JAX holds it: row-major, experts first."""
    data = tensor.storage.data
    return data.mT if data.ndim == 3 else data.view(tensor.shape[0], -1, data.shape[-1])


def _restored(stored: torch.Tensor, template: Tensor) -> Tensor:
    shape = template.storage.data.shape
    data = stored.mT if len(shape) == 3 else stored.reshape(shape)
    return dataclasses.replace(template, storage=Storage(data, template.storage.layout))


def swizzled_shapes(experts: int, outputs: int, inputs: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    if outputs % _ALIGN or inputs % _ALIGN:
        raise ValueError(
            f"the ogs backend needs MXFP4 matrices whose sides are multiples of {_ALIGN}, not {outputs} x {inputs}: "
            'use backend="torch"'
        )
    templates = _templates(experts, outputs, inputs)
    return tuple(jax.ShapeDtypeStruct(tuple(_stored(template).shape), np.uint8) for template in templates)


def swizzle(out: tuple[torch.Tensor, ...], blocks: torch.Tensor, scales: torch.Tensor) -> None:
    # A few experts at a time: the temporaries are several times the input, and JAX holds most of the memory.
    for expert in range(0, len(blocks), _SWIZZLED_AT_ONCE):
        own = slice(expert, expert + _SWIZZLED_AT_ONCE)
        for target, tensor in zip(out, _swizzle(blocks[own], scales[own]), strict=True):
            target[own] = _stored(tensor)


def unswizzle(out: tuple[torch.Tensor, ...], values: torch.Tensor, scales: torch.Tensor) -> None:
    _, outputs, groups = out[1].shape
    templates = _templates(1, outputs, groups * MXFP4_GROUP)
    for expert in range(len(values)):
        for target, stored, template in zip(out, (values, scales), templates, strict=True):
            storage = _restored(stored[expert : expert + 1], template).storage
            flat = target[expert].flatten(1)
            flat.copy_(storage.layout.unswizzle_data(storage.data)[0].mT[:outputs, : flat.shape[1]])


def matrix(projection: Projection, inputs: int, dtype: torch.dtype, expert: int) -> torch.Tensor:
    weight, scales, bias = projection
    if scales is None:
        return weight[expert]
    outputs, own = bias.shape[1], slice(expert, expert + 1)
    if not on_hopper():
        blocks = weight.new_empty((1, outputs, inputs // MXFP4_GROUP, 16))
        factors = weight.new_empty(blocks.shape[:3])
        unswizzle((blocks, factors), weight[own], scales[own])
        return reference.unpack(blocks[0], factors[0], dtype).T
    out = weight.new_empty((outputs, inputs), dtype=dtype)
    mxfp4.unpack(weight[expert], scales[expert], out)
    return out.T


def _few_tokens(spec: MoeSpec) -> tuple[Tuning, Tuning] | None:
    """How `small_batch` runs the two products, or None where `matmul_ogs` does."""
    slots = spec.tokens * spec.top_k
    if spec.layout != "ogs" or slots > _FEW_SLOTS or not on_hopper():
        return None
    # By the experts that this rank can expect to run: with few, more parts fill the card.
    busy = min(spec.experts, slots / spec.ranks)
    if spec.tokens == 1:
        return Tuning(64, 256, 4, folded=True), Tuning(128, 128, 3, parts=4)
    if busy <= 8:
        return Tuning(128, 128, 4), Tuning(128, 128, 4, parts=4)
    return Tuning(128, 128, 5), Tuning(128, 128, 5, parts=2 if busy <= 32 else 1)


def _heights(spec: MoeSpec) -> tuple[int, ...]:
    """Rows in each kind of tile. Every tile unpacks its expert again, so the tallest leaves room above the mean.

    A tile's empty rows cost as much as full ones, so on Hopper an expert's last rows can go into a shorter one.
    """
    slots = spec.tokens * spec.top_k
    tallest = min(128, max(16, triton.next_power_of_2(int(1.5 * slots / (spec.experts * spec.ranks)))))
    if spec.layout != "ogs" or slots > _MOST_SHORT_SLOTS or not on_hopper():
        return (tallest,)
    return tuple(height for height in (tallest, tallest // 2, tallest // 4) if height >= 16)


@contextmanager
def _flags(spec: MoeSpec, height: int) -> Iterator[None]:
    # Splitting K, and Hopper's persistent kernel, would allocate.
    flags: dict[str, Any] = {"block_m": height, "split_k": 1}
    flags["is_persistent"] = spec.layout == "ogs" and torch.cuda.get_device_capability()[0] >= 10
    if spec.layout == "ogs" and on_hopper():  # Large tiles leave room for two blocks only with three stages.
        flags["num_stages"] = 3 if height >= 64 else 4
    with _FLAGS_LOCK:
        theirs = opt_flags._opt_flags_constraints
        opt_flags._opt_flags_constraints = flags
        try:
            yield
        finally:
            opt_flags._opt_flags_constraints = theirs


class _Routing(RoutingData):
    """Launches only as many tiles as each kind's table has."""

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        return len(self.expt_data.block_pid_map[block_m])


def scratch(spec: MoeSpec) -> tuple[jax.ShapeDtypeStruct, ...]:
    if spec.layout == "mxfp4":
        raise ValueError('these MXFP4 experts are laid out for the torch backend: build them with backend="ogs"')
    if spec.layout == "ogs" and spec.dtype.name != "bfloat16":
        raise ValueError(f'the ogs backend multiplies MXFP4 weights by bfloat16, not {spec.dtype}: use backend="torch"')
    slots = spec.tokens * spec.top_k
    hidden = jax.ShapeDtypeStruct((slots, spec.intermediate), spec.dtype)
    if tunings := _few_tokens(spec):
        table = jax.ShapeDtypeStruct(small_batch.table_shape(slots, spec.experts), np.int32)
        return hidden, jax.ShapeDtypeStruct((slots, tunings[1].parts, spec.hidden), np.float32), table
    routing = sort.sorted_shapes(slots, spec.experts, _heights(spec))
    return (
        hidden,
        jax.ShapeDtypeStruct((slots, spec.hidden), spec.dtype),
        *(jax.ShapeDtypeStruct(shape, np.int32) for shape in routing),
    )


def _matmul(x: torch.Tensor, projection: Projection, routing: RoutingData, out: torch.Tensor, **options: Any) -> None:
    weight, scales, bias = projection
    if scales is not None:
        weight, scales = map(_restored, (weight, scales), _templates(*bias.shape, x.shape[1]))
    precision = PrecisionConfig(weight_scale=scales, allow_tf32=False)
    matmul_ogs(x, weight, bias, routing, precision_config=precision, y=out[None], **options)


def run(
    spec: MoeSpec,
    tokens: Routed,
    weights: tuple[Projection, Projection],
    out: torch.Tensor,
    scratch: tuple[torch.Tensor, ...],
) -> None:
    """Nothing is allocated, so a graph that records them touches only XLA's memory."""
    gate_up, down = weights
    if tunings := _few_tokens(spec):
        hidden, rows, table = scratch
        # One token's experts all finish together, so a table would only cost a launch.
        groups = small_batch.fill(table, tokens.ids, spec.experts) if spec.tokens > 1 else None
        small_batch.product(tokens.x, tokens.ids, groups, gate_up, hidden, tunings[0], (spec.alpha, spec.limit))
        small_batch.product(hidden, tokens.ids, groups, down, rows, tunings[1])
        sort.sum_slots(rows, None, tokens, spec.experts, out, early=True)
        return

    hidden, rows, *indices = scratch
    order, heights = sort.Sorted(*indices), _heights(spec)
    tiles = dict(zip(heights, (order.tiles, *order.short_tiles), strict=True))
    by_tile = ExptData(order.counts, order.first_row, dict.fromkeys(heights, order.first_tile), tiles)
    routing = _Routing(None, order.counts, spec.experts, spec.top_k, by_tile)
    gather = GatherIndx(order.slot_of_row, order.row_of_slot)
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (spec.alpha, spec.limit), 2)

    sort.sort_by_expert(tokens.ids, heights, order)
    # A row has the same tile in both products, so the kinds can run side by side. Each fills the others' gaps.
    with forked(len(heights)) as streams:
        for height, stream in zip(heights, streams, strict=True):
            with torch.cuda.stream(stream), _flags(spec, height):
                _matmul(tokens.x, gate_up, routing, hidden, gather_indx=gather, fused_activation=swiglu)
                _matmul(hidden, down, routing, rows)
    sort.sum_slots(rows[:, None], order.row_of_slot, tokens, spec.experts, out, early=False)
