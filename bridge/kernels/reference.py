"""The `torch` backend: experts in plain PyTorch, one at a time. The CPU's kernel, and the readable reference."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import torch

from bridge.spec import MoeSpec, Projection, Routed

CAPTURABLE = False  # It reads the routing on the host.

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class ByExpert(NamedTuple):
    """The slots that have an expert, sorted by it. A slot is one (token, expert) pair."""

    slots: torch.Tensor
    tokens: torch.Tensor
    ids: torch.Tensor
    counts: dict[int, int]

    @classmethod
    def sort(cls, ids: torch.Tensor, experts: int) -> "ByExpert":
        ordered, slots = ids.flatten().sort(stable=True)
        ordered, slots = ordered[ordered != -1], slots[ordered != -1]
        counts = Counter(ordered.tolist())
        for expert in counts:
            if not 0 <= expert < experts:
                raise ValueError(f"expert id {expert} is neither -1 nor one of the {experts} experts")
        return cls(slots, slots // ids.shape[1], ordered, counts)

    def split(self, left: torch.Tensor, right: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        sizes = list(self.counts.values())
        return zip(self.counts, left.split(sizes), right.split(sizes), strict=True)

    def multiply(self, rows: torch.Tensor, matrix: Callable[[int], torch.Tensor], width: int) -> torch.Tensor:
        out = rows.new_empty((len(rows), width))
        for expert, own, result in self.split(rows, out):
            torch.mm(own, matrix(expert), out=result)
        return out

    def sum_into(self, out: torch.Tensor, rows: torch.Tensor) -> None:
        """Each token's rows, added in float32."""
        out.copy_(rows.new_zeros(out.shape, dtype=torch.float32).index_add_(0, self.tokens, rows.float()))


@functools.cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values of each MXFP4 byte, low nibble first."""
    codes = [*_MAGNITUDES, *(-value for value in _MAGNITUDES)]
    return torch.tensor([(low, high) for high in codes for low in codes], dtype=dtype, device=device)


def unpack(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """MXFP4 blocks [..., groups, 16] and scales [..., groups] as values [..., groups * 32]."""
    values = _byte_values(dtype, blocks.device).index_select(0, blocks.flatten().int()).view(*scales.shape, -1)
    return values.mul_(torch.exp2(scales.float() - 127).to(dtype)[..., None]).flatten(-2)


def matrix(projection: Projection, inputs: int, dtype: torch.dtype, expert: int) -> torch.Tensor:
    weight, scales, _ = projection
    return weight[expert] if scales is None else unpack(weight[expert], scales[expert], dtype).T


def swiglu(gate_up: torch.Tensor, alpha: float, limit: float | None) -> torch.Tensor:
    gate, up = gate_up[..., ::2], gate_up[..., 1::2]
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def scratch(spec: MoeSpec) -> tuple[jax.ShapeDtypeStruct, ...]:
    return ()


def run(
    spec: MoeSpec,
    tokens: Routed,
    weights: tuple[Projection, Projection],
    out: torch.Tensor,
    scratch: tuple[torch.Tensor, ...],
) -> None:
    order, (gate_up, down) = ByExpert.sort(tokens.ids, spec.experts), weights

    def project(rows: torch.Tensor, projection: Projection) -> torch.Tensor:
        of_expert = functools.partial(matrix, projection, rows.shape[1], out.dtype)
        return order.multiply(rows.to(out.dtype), of_expert, projection.bias.shape[1]) + projection.bias[order.ids]

    hidden = swiglu(project(tokens.x[order.tokens], gate_up), spec.alpha, spec.limit)
    order.sum_into(out, project(hidden, down) * tokens.gates.flatten()[order.slots, None])
