"""The `torch` backend: experts in plain PyTorch, one at a time. The CPU's kernel, and the readable reference."""

import functools
from collections import Counter

import jax
import torch

from bridge.spec import MoeSpec, Projection, Routed

CAPTURABLE = False  # It reads the routing on the host.

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values of each MXFP4 byte, low nibble first."""
    codes = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]
    return torch.tensor([(low, high) for high in codes for low in codes], dtype=dtype, device=device)


def unpack(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """MXFP4 blocks [..., groups, 16] and scales [..., groups] as values [..., groups * 32]."""
    values = _byte_values(dtype, blocks.device).index_select(0, blocks.flatten().int()).view(*scales.shape, -1)
    return values.mul_(torch.exp2(scales.float() - 127).to(dtype)[..., None]).flatten(-2)


def swiglu(gate_up: torch.Tensor, alpha: float, limit: float | None) -> torch.Tensor:
    gate, up = gate_up[..., ::2], gate_up[..., 1::2]
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def _project(x: torch.Tensor, projection: Projection, ids: torch.Tensor, counts: dict[int, int]) -> torch.Tensor:
    """Multiply rows that are sorted by expert, and add the bias in float32. One expert is unpacked at a time."""
    weight, scales, bias = projection
    out, sizes = x.new_empty((len(x), bias.shape[1])), list(counts.values())
    for expert, rows, result in zip(counts, x.split(sizes), out.split(sizes), strict=True):
        matrix = weight[expert] if scales is None else unpack(weight[expert], scales[expert], x.dtype).T
        torch.mm(rows, matrix, out=result)
    return out + bias[ids]


def scratch(spec: MoeSpec) -> tuple[jax.ShapeDtypeStruct, ...]:
    return ()


def run(
    spec: MoeSpec,
    tokens: Routed,
    weights: tuple[Projection, Projection],
    out: torch.Tensor,
    scratch: tuple[torch.Tensor, ...],
) -> None:
    ids, slots = tokens.ids.flatten().sort(stable=True)
    ids, slots = ids[ids != -1], slots[ids != -1]
    counts = Counter(ids.tolist())
    for expert in counts:
        if not 0 <= expert < spec.experts:
            raise ValueError(f"expert id {expert} is neither -1 nor one of the {spec.experts} experts")

    rows = slots // spec.top_k
    gate_up, down = weights
    hidden = swiglu(_project(tokens.x[rows], gate_up, ids, counts), spec.alpha, spec.limit)
    weighted = _project(hidden.to(out.dtype), down, ids, counts) * tokens.gates.flatten()[slots, None]
    out.copy_(weighted.new_zeros(out.shape).index_add_(0, rows, weighted))
