"""Compiles every kernel of a layer for a GPU that need not be there, by running the launch code on empty tensors."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import torch

from bridge.experts import router
from bridge.interop.device import Card
from bridge.interop.trees import torch_zeros
from bridge.kernels.family import GpuFamily, family_of
from bridge.kernels.install import check_triton_kernels
from bridge.spec import LowRank, MoeSpec, Projection, Routed, Weights

if TYPE_CHECKING:
    from bridge.kernels.ogs import OgsKernel

KIB = 1024
_META = torch.device("meta")  # Its tensors have shapes and strides, and no memory.

# Every choice of a kernel holds for a range of token counts. Above the first counts, no range is narrower than this.
_EVERY_COUNT_UP_TO = 64
_STEP_FACTOR = 2**0.25
_MOST_TOKENS = 2**18  # Of all ranks. From here on, no choice changes.


class Target(NamedTuple):
    card: Card
    multiprocessors: int
    shared_bytes: int  # The most that one block can have.


TARGETS = {
    "8.0": Target(Card("A100", (8, 0)), multiprocessors=108, shared_bytes=163 * KIB),
    "8.9": Target(Card("L40S", (8, 9)), multiprocessors=142, shared_bytes=99 * KIB),
    "9.0": Target(Card("H100", (9, 0)), multiprocessors=132, shared_bytes=227 * KIB),
    "10.0": Target(Card("B200", (10, 0)), multiprocessors=148, shared_bytes=227 * KIB),
    "12.0": Target(Card("RTX PRO 6000", (12, 0)), multiprocessors=188, shared_bytes=99 * KIB),
}


class Compiled(NamedTuple):
    kernels: int
    most_shared_bytes: int


def token_counts(ranks: int) -> list[int]:
    """Counts of one rank's tokens that between them reach every kernel."""
    counts = list(range(1, _EVERY_COUNT_UP_TO + 1))
    count = float(_EVERY_COUNT_UP_TO)
    while counts[-1] * ranks < _MOST_TOKENS:
        count *= _STEP_FACTOR
        counts.append(round(count))
    return counts


def compile_layer(target: Target, layer: MoeSpec, counts: list[int]) -> Compiled:
    """Compile the router, the experts (in FP8 too) and their backward pass, for each count of one rank's tokens.

    `layer.tokens` is not read. Raises `ValueError` for the first kernel that does not compile, or does not fit.
    """
    check_triton_kernels()
    # Imported late, because most machines without a GPU have no Triton.
    from bridge.kernels.ogs import OgsKernel
    from bridge.tools.stand_in import Properties, stand_in

    kernel = OgsKernel(family_of(target.card))
    properties = Properties(target.multiprocessors, target.shared_bytes)

    with stand_in(target.card.capability, properties) as shared_bytes:
        weights = Weights(
            gate_up=_projection(
                kernel, layer, outputs=2 * layer.intermediate, inputs=layer.hidden, rank=layer.gate_up_rank
            ),
            down=_projection(kernel, layer, outputs=layer.hidden, inputs=layer.intermediate, rank=layer.down_rank),
        )

        for count in counts:
            try:
                _launch_router(kernel, layer, count)
                spec = dataclasses.replace(layer, tokens=layer.ranks * count)
                _launch_experts(kernel, spec, weights)
                _launch_fp8(kernel, spec, weights)
                if not spec.masks_adapters:  # Such adapters only sample.
                    _launch_backward(kernel, spec, weights)
            except Exception as error:  # Triton's stages each raise errors of their own.
                cause = str(error).strip().rpartition("\n")[2]  # A listing of the kernel's source comes first.
                raise ValueError(f"at {count} tokens, {type(error).__name__}: {cause}") from error

    return Compiled(kernels=len(shared_bytes), most_shared_bytes=max(shared_bytes.values()))


def _projection(kernel: "OgsKernel", layer: MoeSpec, outputs: int, inputs: int, rank: int) -> Projection[torch.Tensor]:
    a = jax.ShapeDtypeStruct((layer.experts, inputs, rank), layer.dtype)
    b = jax.ShapeDtypeStruct((layer.experts, rank, outputs), layer.dtype)
    adapter = LowRank(a, b) if rank else None

    bias = jax.ShapeDtypeStruct((layer.experts, outputs), np.float32)
    if layer.layout == "dense":
        weight = jax.ShapeDtypeStruct((layer.experts, inputs, outputs), layer.dtype)
        return torch_zeros(Projection(weight, None, bias, adapter), _META)

    values, scales = kernel.layout.shapes(layer.experts, outputs, inputs)
    return torch_zeros(Projection(values, scales, bias, adapter), _META)


def _launch_router(kernel: "OgsKernel", layer: MoeSpec, count: int) -> None:
    from bridge.kernels.router import route

    x = jax.ShapeDtypeStruct((count, layer.hidden), layer.dtype)
    if not router.runs_on(kernel.family, x):
        return

    experts = layer.experts * layer.ranks
    valid = jax.ShapeDtypeStruct((count,), np.bool_)
    scale = jax.ShapeDtypeStruct((layer.hidden,), layer.dtype)
    weight = jax.ShapeDtypeStruct((experts, layer.hidden), layer.dtype)
    bias = jax.ShapeDtypeStruct((experts,), layer.dtype)

    out = torch_zeros(router.result_shapes(x, experts, layer.top_k), _META)
    operands = torch_zeros((x, valid, scale, weight, bias), _META)
    route(out, *operands, eps=1e-5)


def _launch_experts(kernel: "OgsKernel", spec: MoeSpec, weights: Weights[torch.Tensor]) -> None:
    tokens: Routed[torch.Tensor] = torch_zeros(spec.token_shapes, _META)
    scratch = torch_zeros(kernel.scratch(spec), _META)
    kernel.run(spec, tokens, weights, torch.empty_like(tokens.x), scratch)


def _launch_fp8(kernel: "OgsKernel", spec: MoeSpec, weights: Weights[torch.Tensor]) -> None:
    from bridge.kernels.fp8.forward import obstacle

    if kernel.family is GpuFamily.HOPPER and not spec.batch_invariant and obstacle(spec) is None:
        _launch_experts(kernel, dataclasses.replace(spec, activation_dtype="fp8"), weights)


def _launch_backward(kernel: "OgsKernel", spec: MoeSpec, weights: Weights[torch.Tensor]) -> None:
    """Each operand stands for its own gradient too."""
    tokens: Routed[torch.Tensor] = torch_zeros(spec.token_shapes, _META)
    backward = kernel.backward(spec, tokens, weights, tokens.x, torch_zeros(kernel.backward_scratch(spec), _META))
    backward.to_x(tokens.x)
    backward.to_adapters(weights.adapters)

    # A packed matrix has no gradient.
    backward.to_weights(jax.tree.map(lambda array: None if array.dtype == torch.uint8 else array, weights))
