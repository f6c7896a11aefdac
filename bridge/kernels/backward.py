"""The experts' backward pass, for every backend. It recomputes the activation, and unpacks one matrix at a time."""

import functools

import torch

from bridge.kernels.by_expert import ByExpert
from bridge.kernels.reference import swiglu
from bridge.spec import Kernel, MoeSpec, Projection, Routed, Weights


class Backward:
    """Back from `d_out` to the input of SwiGLU: the part that the tokens' and the weights' gradients share.

    Forward, each pair's row is `y = swiglu(x @ gate_up + bias) @ down + bias`, and its token gets `gate * y`.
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
        self._gate_up_of = functools.partial(kernel.matrix, weights.gate_up, spec.hidden, tokens.x.dtype)
        down_of = functools.partial(kernel.matrix, weights.down, spec.intermediate, tokens.x.dtype)

        self._x = tokens.x[order.tokens]  # [rows, hidden]
        self._d_out = d_out[order.tokens]  # [rows, hidden]
        self._gates = tokens.gates.flatten()[order.pairs, None]  # [rows, 1]

        gate_up = order.multiply(self._x, self._gate_up_of, 2 * spec.intermediate) + weights.gate_up.bias[order.ids]
        # The activations' gradient if every gate were 1. The gates' own gradient needs it in this form.
        self._d_ungated = order.multiply(self._d_out, lambda expert: down_of(expert).T, spec.intermediate)

        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self._activations = swiglu(gate_up.requires_grad_(), spec.alpha, spec.limit)
            (self._d_gate_up,) = torch.autograd.grad(self._activations, gate_up, self._d_ungated * self._gates)

    def to_x(self, d_x: torch.Tensor) -> None:
        """Write `d_x` [tokens, hidden]."""
        hidden = d_x.shape[1]
        d_gate_up = self._d_gate_up.to(d_x.dtype)
        d_rows = self._order.multiply(d_gate_up, lambda expert: self._gate_up_of(expert).T, hidden)
        self._order.sum_into(d_x, d_rows)

    def to_gates(self) -> torch.Tensor:
        """The gates' gradient [tokens, top_k]: each pair's `y . d_out`, without computing `y`."""
        through_matrix = (self._d_ungated * self._activations).sum(1)
        through_bias = (self._d_out * self._down_bias[self._order.ids]).sum(1)

        d_gates = torch.zeros_like(self._tokens.gates)
        d_gates.view(-1)[self._order.pairs] = through_matrix + through_bias
        return d_gates

    def to_weights(self, d_weights: Weights[torch.Tensor]) -> None:
        """Write `d_weights`. A packed matrix is not trained, and has None there."""
        self._to_projection(d_weights.gate_up, self._x, self._d_gate_up)
        self._to_projection(d_weights.down, self._activations, self._d_out * self._gates)

    def _to_projection(
        self, d_projection: Projection[torch.Tensor], inputs: torch.Tensor, d_outputs: torch.Tensor
    ) -> None:
        d_projection.bias.zero_()
        d_projection.bias.index_add_(0, self._order.ids, d_outputs)

        d_weight = d_projection.weight
        if d_weight is None:
            return
        d_weight.zero_()
        for expert, rows, d_rows in self._order.split(inputs.to(d_weight.dtype), d_outputs.to(d_weight.dtype)):
            torch.mm(rows.T, d_rows, out=d_weight[expert])
