"""A Triton kernel for the middle of the backward pass: back through SwiGLU, and to the gates."""

import torch
import triton
import triton.language as tl

from bridge.spec import MoeSpec

_BLOCK = 1024  # Columns at a time.


def swiglu_gradients(
    spec: MoeSpec,
    ids: torch.Tensor,
    row_of_pair: torch.Tensor,
    d_out: torch.Tensor,
    down_bias: torch.Tensor,
    gate_up: torch.Tensor,
    d_activations: torch.Tensor,
    d_gates: torch.Tensor,
) -> None:
    """Write all of `d_gates` [tokens, top_k].

    In place, `gate_up` [rows, 2 * intermediate] becomes its own gradient, and `d_activations` [rows, intermediate]
    becomes the activations.
    """
    _swiglu_gradients[(spec.pairs,)](
        ids=ids,
        row_of_pair=row_of_pair,
        d_out=d_out,
        down_bias=down_bias,
        gate_up=gate_up,
        d_activations=d_activations,
        d_gates=d_gates,
        EXPERTS=spec.experts,
        TOP_K=spec.top_k,
        HIDDEN=spec.hidden,
        INTERMEDIATE=spec.intermediate,
        ALPHA=spec.alpha,
        LIMIT=spec.limit,
        BLOCK=_BLOCK,
    )


@triton.jit
def _swiglu_gradients(
    ids,
    row_of_pair,
    d_out,
    down_bias,
    gate_up,
    d_activations,
    d_gates,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INTERMEDIATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program takes one pair. Its gate's gradient is `y . d_out`, which it finds without computing `y`."""
    pair = tl.program_id(0).to(tl.int64)
    expert = tl.load(ids + pair)
    if (expert < 0) | (expert >= EXPERTS):
        tl.store(d_gates + pair, tl.where(expert == -1, 0.0, float("nan")))  # As in `sum_pairs`.
        return

    row = tl.load(row_of_pair + pair).to(tl.int64)
    d_gate = tl.zeros([BLOCK], tl.float32)
    for start in range(0, INTERMEDIATE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        wide_columns = 2 * start + tl.arange(0, 2 * BLOCK)
        pointers = d_activations + row * INTERMEDIATE + columns
        wide_pointers = gate_up + 2 * row * INTERMEDIATE + wide_columns
        gradient = tl.load(pointers, mask=columns < INTERMEDIATE, other=0.0).to(tl.float32)
        both = tl.load(wide_pointers, mask=wide_columns < 2 * INTERMEDIATE, other=0.0).to(tl.float32)

        activations, d_both = _through_swiglu(both, gradient, ALPHA, LIMIT)
        d_gate += gradient * activations
        tl.debug_barrier()  # A thread may store what another has loaded.
        tl.store(pointers, activations, mask=columns < INTERMEDIATE)
        tl.store(wide_pointers, d_both, mask=wide_columns < 2 * INTERMEDIATE)

    for start in range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        bias = tl.load(down_bias + expert * HIDDEN + columns, mask=columns < HIDDEN, other=0.0)
        d_gate += bias * tl.load(d_out + pair // TOP_K * HIDDEN + columns, mask=columns < HIDDEN, other=0.0)
    tl.store(d_gates + pair, tl.sum(d_gate))


@triton.jit
def _through_swiglu(gate_up, d_activations, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """The activations, and the gradient of `gate_up`."""
    raw_gate, raw_up = tl.split(gate_up.reshape(d_activations.shape[0], 2))
    gate = raw_gate
    up = raw_up
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)

    sigmoid = tl.sigmoid(ALPHA * gate)
    d_gate = d_activations * (up + 1) * sigmoid * (1 + ALPHA * gate * (1 - sigmoid))
    d_up = d_activations * gate * sigmoid
    # A value that was clipped has no gradient.
    d_gate_up = tl.join(d_gate * (gate == raw_gate), d_up * (up == raw_up))
    return gate * sigmoid * (up + 1), d_gate_up.reshape(gate_up.shape)
