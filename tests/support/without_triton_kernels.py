"""What it takes to compile our own kernels where `triton_kernels` is not installed, since no package index has it.

Our kernels call three of its functions. Their stand-ins return the right shapes and types, but NOT the right values.
"""

import sys
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import triton
import triton.language as tl

import bridge.kernels.mxfp4

_MODULES = (
    "matmul_ogs",
    "matmul_ogs_details",
    "routing",
    "swiglu",
    "tensor",
    "tensor_details",
    "tensor_details.layout_details.hopper_value",
)


@triton.jit
def _swiglu(gate_up, alpha, limit):
    gate, up = gate_up.reshape(gate_up.shape[0], gate_up.shape[1] // 2, 2).split()
    return gate * up


@triton.jit
def _unshuffle(lines, mma_version: tl.constexpr):
    return lines.reshape(4 * lines.shape[0], lines.shape[1] // 4)


@triton.jit
def _to_bfloat16(codes, exponents, mx_axis: tl.constexpr):
    weights = tl.join(codes, codes).reshape(exponents.shape[0], exponents.shape[1], 32) * exponents[:, :, None]
    return weights.reshape(exponents.shape[0], 32 * exponents.shape[1]).to(tl.bfloat16)


def hopper_shapes(experts, outputs, inputs):
    """The shapes of swizzled values and scales, as `bridge.kernels.mxfp4.hopper` reads them."""
    values = (experts, outputs // 4, 2 * inputs)
    scales = (experts, 4 * triton.cdiv(outputs, 128), 256 * triton.cdiv(inputs, 256))
    return jax.ShapeDtypeStruct(values, np.uint8), jax.ShapeDtypeStruct(scales, np.uint8)


@contextmanager
def stand_ins():
    """Within this block, the `ogs` backend imports and launches our kernels for Hopper, and skips `matmul_ogs`."""
    library = mock.MagicMock(swiglu_fn=_swiglu, _unshuffle_triton=_unshuffle, mxfp4_to_bf16_triton=_to_bfloat16)
    library.RoutingData = library.layout.HopperMXValueLayout = mock.Mock  # We subclass these.

    known = set(sys.modules)
    sys.modules.update({f"triton_kernels.{name}": library for name in _MODULES} | {"triton_kernels": library})
    try:
        with (
            mock.patch.dict(vars(bridge.kernels)),
            mock.patch.dict(vars(bridge.kernels.mxfp4)),
            mock.patch("bridge.tools.compile_check.check_triton_kernels"),
            mock.patch("bridge.kernels.large.forward._matmul"),
            mock.patch("bridge.kernels.mxfp4.layout.OgsLayout.shapes", staticmethod(hopper_shapes)),
        ):
            yield
    finally:
        for name in set(sys.modules) - known:
            if name.startswith(("triton_kernels", "bridge.kernels.")):
                del sys.modules[name]
