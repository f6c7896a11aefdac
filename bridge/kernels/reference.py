"""The `torch` backend: experts in plain PyTorch, one at a time. The CPU's kernel, and the readable reference."""

import functools

import jax
import torch

from bridge.kernels.by_expert import ByExpert
from bridge.kernels.grouped_linear import GroupedLinear
from bridge.spec import MoeSpec, Projection, Routed, Scratch, Weights

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of an MXFP4 code's three low bits. The fourth is its sign.
_SCALE_BIAS = 127  # A scale of s stands for 2 ** (s - 127).


class ReferenceKernel:
    capturable = False  # It reads the routing on the host.

    def scratch(self, spec: MoeSpec) -> Scratch:
        return ()

    def warm_up(self, spec: MoeSpec, weights: Weights[jax.ShapeDtypeStruct]) -> None:
        """There is nothing to compile."""

    def run(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        out: torch.Tensor,
        scratch: Scratch,
    ) -> None:
        order = ByExpert(tokens.ids, spec.experts)
        x = tokens.x[order.tokens]  # [rows, hidden]
        gates = tokens.gates.flatten()[order.pairs, None]  # [rows, 1]
        gate_up = GroupedLinear(self, weights.gate_up, spec.hidden, tokens, order)
        down = GroupedLinear(self, weights.down, spec.intermediate, tokens, order)

        y = down.forward(swiglu(gate_up.forward(x), spec.alpha, spec.limit))
        order.sum_into(out, y * gates)

    def matrix(
        self, projection: Projection[torch.Tensor], inputs: int, dtype: torch.dtype, expert: int
    ) -> torch.Tensor:
        if projection.scales is None:
            return projection.weight[expert]
        return unpack(projection.weight[expert], projection.scales[expert], dtype).T


def swiglu(gate_up: torch.Tensor, alpha: float, limit: float | None) -> torch.Tensor:
    """From [..., 2 * intermediate], where the gate and `up` alternate, to [..., intermediate]."""
    gate = gate_up[..., ::2]
    up = gate_up[..., 1::2]
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def unpack(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """MXFP4 blocks [..., groups, 16] and scales [..., groups] as values [..., groups * 32]."""
    table = _byte_values(dtype, blocks.device)
    values = table.index_select(0, blocks.flatten().int())
    values = values.view(*scales.shape, -1)  # [..., groups, 32]

    factors = torch.exp2(scales.float() - _SCALE_BIAS).to(dtype)
    return values.mul_(factors[..., None]).flatten(-2)


def unpack_matrices(out: torch.Tensor, blocks: torch.Tensor, scales: torch.Tensor) -> None:
    """Write `out` [experts, inputs, outputs]. One expert at a time, since the temporaries are torch's."""
    for matrix, own_blocks, own_scales in zip(out, blocks, scales, strict=True):
        matrix.copy_(unpack(own_blocks, own_scales, out.dtype).T)


@functools.cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values of each MXFP4 byte, low nibble first."""
    values = [sign * magnitude for sign in (1, -1) for magnitude in _MAGNITUDES]
    return torch.tensor([(low, high) for high in values for low in values], dtype=dtype, device=device)
