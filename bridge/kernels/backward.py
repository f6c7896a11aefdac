"""The experts' backward pass, for every backend. It recomputes the activation, and unpacks one matrix at a time."""

import torch

from bridge.kernels.by_expert import ByExpert
from bridge.kernels.grouped_linear import GroupedLinear
from bridge.kernels.reference import swiglu
from bridge.spec import Adapters, Kernel, MoeSpec, Routed, Weights


class Backward:
    """Back from `d_out` to the input of SwiGLU: the part that the tokens' and the weights' gradients share.

    Forward, each pair's row is `y = down(swiglu(gate_up(x)))`, and its token gets `gate * y`.
    A name that starts with `d_` is the gradient of what follows.
    """

    def __init__(
        self,
        spec: MoeSpec,
        kernel: Kernel,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        d_out: torch.Tensor,
    ) -> None:
        order = ByExpert(tokens.ids, spec.experts)
        self._order = order
        self._tokens = tokens
        self._down_bias = weights.down.bias
        self._gate_up = GroupedLinear(kernel, weights.gate_up, spec.hidden, tokens, order)
        self._down = GroupedLinear(kernel, weights.down, spec.intermediate, tokens, order)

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
        """Write `d_x` [tokens, hidden]."""
        self._order.sum_into(d_x, self._gate_up.to_rows(self._d_gate_up))

    def to_gates(self) -> torch.Tensor:
        """The gates' gradient [tokens, top_k]: each pair's `y . d_out`, without computing `y`."""
        through_matrix = (self._d_ungated * self._activations).sum(1)
        through_bias = (self._d_out * self._down_bias[self._order.ids]).sum(1)

        d_gates = torch.zeros_like(self._tokens.gates)
        d_gates.view(-1)[self._order.pairs] = through_matrix + through_bias
        return d_gates

    def to_weights(self, d_weights: Weights[torch.Tensor]) -> None:
        """Write `d_weights`, but for its adapters."""
        self._gate_up.to_weights(d_weights.gate_up, self._x, self._d_gate_up)
        self._down.to_weights(d_weights.down, self._activations, self._d_out * self._gates)

    def to_adapters(self, d_adapters: Adapters[torch.Tensor]) -> None:
        """Write `d_adapters`."""
        if d_adapters.gate_up:
            self._gate_up.to_adapter(d_adapters.gate_up, self._x, self._d_gate_up)
        if d_adapters.down:
            self._down.to_adapter(d_adapters.down, self._activations, self._d_out * self._gates)
