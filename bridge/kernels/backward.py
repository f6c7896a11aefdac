"""The experts' backward pass, for every backend. It recomputes the activation, and unpacks one matrix at a time."""

import functools

import torch

from bridge.kernels.reference import ByExpert, swiglu
from bridge.spec import Kernel, MoeSpec, Projection, Routed


class Backward:
    """The part that both kinds of gradient share. Rows are slots, sorted by expert."""

    def __init__(
        self, spec: MoeSpec, kernel: Kernel, tokens: Routed, weights: tuple[Projection, Projection], d_out: torch.Tensor
    ) -> None:
        order, (gate_up, down), dtype = ByExpert.sort(tokens.ids, spec.experts), weights, tokens.x.dtype
        self._order, self._tokens, self._down_bias = order, tokens, down.bias
        self._first = functools.partial(kernel.matrix, gate_up, spec.hidden, dtype)
        second = functools.partial(kernel.matrix, down, spec.intermediate, dtype)
        self._x, self._d_y = tokens.x[order.tokens], d_out[order.tokens]
        self._gates = tokens.gates.flatten()[order.slots, None]

        before = order.multiply(self._x, self._first, 2 * spec.intermediate) + gate_up.bias[order.ids]
        self._d_ungated = order.multiply(self._d_y, lambda expert: second(expert).T, spec.intermediate)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self._hidden = swiglu(before.requires_grad_(), spec.alpha, spec.limit)
            (self._d_before,) = torch.autograd.grad(self._hidden, before, self._d_ungated * self._gates)

    def to_tokens(self, d_x: torch.Tensor) -> torch.Tensor:
        """Writes `d_x`, and returns the gates' gradient."""
        order, d_gates = self._order, torch.zeros_like(self._tokens.gates)
        order.sum_into(d_x, order.multiply(self._d_before.to(d_x.dtype), lambda e: self._first(e).T, d_x.shape[1]))
        through_bias = (self._d_y * self._down_bias[order.ids]).sum(1)
        d_gates.view(-1)[order.slots] = (self._d_ungated * self._hidden).sum(1) + through_bias
        return d_gates

    def to_weights(self, d_gate_up: Projection, d_down: Projection) -> None:
        pairs = (d_gate_up, self._x, self._d_before), (d_down, self._hidden, self._d_y * self._gates)
        for (d_weight, _, d_bias), inputs, d_outputs in pairs:
            d_bias.zero_().index_add_(0, self._order.ids, d_outputs)
            if d_weight is not None:
                d_weight.zero_()
                for expert, rows, d_rows in self._order.split(inputs.to(d_weight.dtype), d_outputs.to(d_weight.dtype)):
                    torch.mm(rows.T, d_rows, out=d_weight[expert])
