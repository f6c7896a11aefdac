"""MXFP4 weights in the order of bytes that `matmul_ogs` reads. Putting them in that order is called swizzling.

In a checkpoint they are blocks [experts, outputs, inputs / 32, 16] and scales [experts, outputs, inputs / 32].
Swizzled, they are two plain arrays of bytes, which JAX holds. `triton_kernels` wraps each in a `Tensor` of its own,
which knows the logical shape and the layout.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import numpy as np
import torch
from triton_kernels.tensor import FP4, Storage, Tensor, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout as layouts

from bridge.kernels.family import GpuFamily
from bridge.kernels.mxfp4 import hopper, unpacking
from bridge.spec import MXFP4_GROUP, MXFP4_GROUP_BYTES, Array

_SIDE_MULTIPLE = 64  # Hopper's swizzle mixes this many inputs, so the kernel cannot mask a part of them.
_GROUPS_MULTIPLE = 8  # The kernel reads swizzled scales unmasked, up to the end of its last block of inputs.
_SWIZZLED_AT_ONCE = 4  # Experts. The temporaries are several times the input, and JAX holds most of the memory.


class Packed(NamedTuple, Generic[Array]):
    """One MXFP4 matrix of each of some experts."""

    values: Array
    scales: Array


@dataclass(frozen=True)
class OgsLayout:
    family: GpuFamily

    def shapes(self, experts: int, outputs: int, inputs: int) -> Packed[jax.ShapeDtypeStruct]:
        """Of the swizzled arrays."""
        if outputs % _SIDE_MULTIPLE or inputs % _SIDE_MULTIPLE:
            raise ValueError(
                f"the ogs backend needs MXFP4 matrices whose sides are multiples of {_SIDE_MULTIPLE}, "
                f'not {outputs} x {inputs}: use backend="torch"'
            )
        template = _template(self.family, experts, outputs, inputs)
        return Packed(
            values=jax.ShapeDtypeStruct(tuple(_unwrap(template.values).shape), np.uint8),
            scales=jax.ShapeDtypeStruct(tuple(_unwrap(template.scales).shape), np.uint8),
        )

    def swizzle(self, out: Packed[torch.Tensor], blocks: torch.Tensor, scales: torch.Tensor) -> None:
        """Write a checkpoint's `blocks` and `scales` to `out`, swizzled."""
        for first in range(0, len(blocks), _SWIZZLED_AT_ONCE):
            experts = slice(first, first + _SWIZZLED_AT_ONCE)
            swizzled = _swizzle(self.family, blocks[experts], scales[experts])
            out.values[experts] = _unwrap(swizzled.values)
            out.scales[experts] = _unwrap(swizzled.scales)

    def unswizzle(self, out: tuple[torch.Tensor, torch.Tensor], values: torch.Tensor, scales: torch.Tensor) -> None:
        """Write swizzled `values` and `scales` to `out`, as a checkpoint's blocks and scales."""
        out_blocks, out_scales = out
        experts, outputs, groups = out_scales.shape

        for expert in range(experts):
            own = slice(expert, expert + 1)
            swizzled = self.wrap(values[own], scales[own], outputs, groups * MXFP4_GROUP)
            _unswizzle_into(out_blocks[expert].flatten(1), swizzled.values)
            _unswizzle_into(out_scales[expert], swizzled.scales)

    def wrap(self, values: torch.Tensor, scales: torch.Tensor, outputs: int, inputs: int) -> Packed[Tensor]:
        """Swizzled arrays as `matmul_ogs` takes them. Nothing is copied."""
        template = _template(self.family, len(values), outputs, inputs)
        return Packed(_wrap(values, template.values), _wrap(scales, template.scales))

    def unpack(self, out: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> None:
        """Write swizzled `values` and `scales` to `out` [experts, outputs, inputs]."""
        if self.family is GpuFamily.HOPPER:
            hopper.unpack(values, scales, out)
            return

        _, outputs, inputs = out.shape
        blocks = values.new_empty((1, outputs, inputs // MXFP4_GROUP, MXFP4_GROUP_BYTES))
        block_scales = values.new_empty(blocks.shape[:-1])
        for expert, matrix in enumerate(out):
            self.unswizzle((blocks, block_scales), values[expert, None], scales[expert, None])
            matrix.copy_(unpacking.unpack(blocks[0], block_scales[0], out.dtype))


class _HopperValueLayout(layouts.HopperMXValueLayout):
    def swizzle_data(self, data: torch.Tensor) -> torch.Tensor:
        if not data.is_meta:
            return super().swizzle_data(data)
        # Arithmetic on a tensor without data would import torch's compiler, which takes seconds.
        experts, input_bytes, outputs = data.shape
        return data.new_empty((experts, outputs // 4, 4 * input_bytes)).mT


def _swizzle(family: GpuFamily, blocks: torch.Tensor, scales: torch.Tensor) -> Packed[Tensor]:
    # `matmul_ogs` sees [experts, inputs, outputs], with the inputs adjacent in memory.
    values = wrap_torch_tensor(blocks.flatten(-2).mT, dtype=FP4)
    padding = -scales.shape[-1] % _GROUPS_MULTIPLE
    padded_scales = wrap_torch_tensor(torch.nn.functional.pad(scales, (0, padding)).mT)

    if family is GpuFamily.HOPPER:
        return Packed(
            convert_layout(values, _HopperValueLayout, mx_axis=1),
            convert_layout(padded_scales, layouts.HopperMXScaleLayout, mx_axis=1, num_warps=hopper.WARPS),
        )
    if family is GpuFamily.BLACKWELL:
        return Packed(
            convert_layout(values, layouts.BlackwellMXValueLayout),
            convert_layout(padded_scales, layouts.BlackwellMXScaleLayout),
        )
    return Packed(values, padded_scales)


@functools.cache
def _template(family: GpuFamily, experts: int, outputs: int, inputs: int) -> Packed[Tensor]:
    """Swizzled values and scales with their shapes and layouts, but no data."""
    groups = inputs // MXFP4_GROUP
    blocks = torch.empty((experts, outputs, groups, MXFP4_GROUP_BYTES), dtype=torch.uint8, device="meta")
    scales = torch.empty((experts, outputs, groups), dtype=torch.uint8, device="meta")
    return _swizzle(family, blocks, scales)


def _unwrap(tensor: Tensor) -> torch.Tensor:
    """A swizzled tensor's bytes as JAX holds them: three axes, row-major, experts first."""
    data = tensor.storage.data
    if data.ndim == 3:
        return data.mT
    # Blackwell's scales have five axes.
    experts = tensor.shape[0]
    return data.view(experts, -1, data.shape[-1])


def _wrap(array: torch.Tensor, template: Tensor) -> Tensor:
    """The inverse of `_unwrap`."""
    shape = template.storage.data.shape
    data = array.mT if len(shape) == 3 else array.reshape(shape)
    return dataclasses.replace(template, storage=Storage(data, template.storage.layout))


def _unswizzle_into(out: torch.Tensor, one_expert: Tensor) -> None:
    """`out` is [outputs, bytes], without the layout's padding."""
    storage = one_expert.storage
    padded = storage.layout.unswizzle_data(storage.data)[0].mT
    outputs, width = out.shape
    out.copy_(padded[:outputs, :width])
