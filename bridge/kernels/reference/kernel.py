"""The `torch` backend: experts in plain PyTorch, one at a time. The CPU's kernel, and the readable reference."""

import jax
import torch

from bridge.kernels.reference.by_expert import ByExpert
from bridge.kernels.reference.grouped_linear import GroupedLinear
from bridge.spec import Adapters, MoeSpec, Routed, Scratch, Weights


class ReferenceKernel:
    def is_capturable(self, spec: MoeSpec) -> bool:
        return False  # It reads the routing on the host.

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
        gate_up = GroupedLinear(weights.gate_up, spec.hidden, tokens, order)
        down = GroupedLinear(weights.down, spec.intermediate, tokens, order)

        y = down.forward(swiglu(gate_up.forward(x), spec.alpha, spec.limit))
        order.sum_into(out, y * gates)

    def backward_scratch(self, spec: MoeSpec) -> Scratch:
        return ()

    def backward(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        d_out: torch.Tensor,
        scratch: Scratch,
    ) -> "ReferenceBackward":
        return ReferenceBackward(spec, tokens, weights, d_out)


class ReferenceBackward:
    """Back from `d_out` to the input of SwiGLU: the part that the tokens' and the weights' gradients share.

    Forward, each pair's row is `y = down(swiglu(gate_up(x)))`, and its token gets `gate * y`.
    A name that starts with `d_` is the gradient of what follows.
    """

    def __init__(
        self, spec: MoeSpec, tokens: Routed[torch.Tensor], weights: Weights[torch.Tensor], d_out: torch.Tensor
    ) -> None:
        order = ByExpert(tokens.ids, spec.experts)
        self._order = order
        self._tokens = tokens
        self._down_bias = weights.down.bias
        self._gate_up = GroupedLinear(weights.gate_up, spec.hidden, tokens, order)
        self._down = GroupedLinear(weights.down, spec.intermediate, tokens, order)

        self._x = tokens.x[order.tokens]  # [rows, hidden]
        self._d_out = d_out[order.tokens]  # [rows, hidden]
        self._gates = tokens.gates.flatten()[order.pairs, None]  # [rows, 1]

        gate_up = self._gate_up.forward(self._x)
        # The activations' gradient if every gate were 1. The gates' own gradient needs it in this form.
        self._d_ungated = self._down.to_rows(self._d_out)

        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self._activations = swiglu(gate_up.requires_grad_(), spec.alpha, spec.limit)
            (self._d_gate_up,) = torch.autograd.grad(self._activations, gate_up, self._d_ungated * self._gates)

    def to_x(self, d_x: torch.Tensor) -> None:
        self._order.sum_into(d_x, self._gate_up.to_rows(self._d_gate_up))

    def to_gates(self) -> torch.Tensor:
        """Each pair's `y . d_out`, without computing `y`."""
        through_matrix = (self._d_ungated * self._activations).sum(1)
        through_bias = (self._d_out * self._down_bias[self._order.ids]).sum(1)

        d_gates = torch.zeros_like(self._tokens.gates)
        d_gates.view(-1)[self._order.pairs] = through_matrix + through_bias
        return d_gates

    def to_weights(self, d_weights: Weights[torch.Tensor]) -> None:
        self._gate_up.to_weights(d_weights.gate_up, self._x, self._d_gate_up)
        self._down.to_weights(d_weights.down, self._activations, self._d_out * self._gates)

    def to_adapters(self, d_adapters: Adapters[torch.Tensor]) -> None:
        if d_adapters.gate_up:
            self._gate_up.to_adapter(d_adapters.gate_up, self._x, self._d_gate_up)
        if d_adapters.down:
            self._down.to_adapter(d_adapters.down, self._activations, self._d_out * self._gates)


def swiglu(gate_up: torch.Tensor, alpha: float, limit: float | None) -> torch.Tensor:
    """From [..., 2 * intermediate], where the gate and `up` alternate, to [..., intermediate]."""
    gate = gate_up[..., ::2]
    up = gate_up[..., 1::2]
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)
