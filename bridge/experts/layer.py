"""One rank's MoE layer as custom calls: dispatch, experts and combine, forward and backward."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import torch

from bridge.exchange.base import Exchange, Identity
from bridge.experts.weights import Experts, in_checkpoint_order, sizes
from bridge.interop.custom_call import custom_call, shapes_of
from bridge.kernels import select as backends
from bridge.kernels.backward import Backward
from bridge.spec import MoeSpec, Projection, Routed

Weights = tuple[Projection, Projection]


class MoeBackend(NamedTuple):
    """What runs the experts, and how tokens reach them."""

    kernel: str
    exchange: Exchange


@dataclass(frozen=True)
class _Layer:
    """The torch side."""

    spec: MoeSpec
    backend: MoeBackend

    def forward(self, results: Any, tokens: tuple[torch.Tensor, ...], weights: Weights) -> None:
        (out, scratch), (kernel, exchange) = results, self.backend
        delivery = exchange.dispatch(Routed(*tokens), self.spec.experts, out)
        backends.kernel(kernel).run(self.spec, delivery.tokens, weights, delivery.results, scratch)
        exchange.combine(delivery, out)

    def backward(self, results: Any, tokens: tuple[torch.Tensor, ...], weights: Weights) -> None:
        (d_x, d_gates, received), (x, ids, gates, d_out), exchange = results, tokens, self.backend.exchange
        delivery = exchange.dispatch(Routed(x, ids, gates), self.spec.experts, d_x)
        rows = *delivery.tokens, exchange.dispatch(Routed(d_out, ids, gates), self.spec.experts, d_x).tokens.x
        d_slots = self._recomputed(rows, weights).to_tokens(delivery.results)
        d_gates.copy_(exchange.combine(delivery, d_x, d_slots))
        for target, source in zip(received, rows, strict=False):
            target.copy_(source)

    def weight_gradients(self, results: Weights, rows: tuple[torch.Tensor, ...], weights: Weights) -> None:
        self._recomputed(rows, weights).to_weights(*results)

    def _recomputed(self, rows: tuple[torch.Tensor, ...], weights: Weights) -> Backward:
        return Backward(self.spec, backends.kernel(self.backend.kernel), Routed(*rows[:3]), weights, rows[3])


def _layer(backend: MoeBackend, x: jax.Array, ids: jax.Array, experts: Experts) -> tuple[_Layer, Weights]:
    if backend.kernel == "torch":
        experts = in_checkpoint_order(experts)
    count, hidden, intermediate = sizes(experts)
    spec = MoeSpec(
        tokens=backend.exchange.ranks * len(x),
        top_k=ids.shape[1],
        experts=count,
        ranks=backend.exchange.ranks,
        hidden=hidden,
        intermediate=intermediate,
        dtype=x.dtype,
        layout=experts.layout,
        alpha=experts.alpha,
        limit=experts.limit,
    )
    return _Layer(spec, backend), (experts.gate_up, experts.down)


def forward(backend: MoeBackend, experts: Experts, tokens: tuple[jax.Array, ...]) -> jax.Array:
    x, ids, gates = tokens
    (layer, weights), kernel = _layer(backend, x, ids, experts), backends.kernel(backend.kernel)
    # Scratch is a result, so that XLA keeps it for as long as a graph can replay into it.
    results = shapes_of(x), kernel.scratch(layer.spec)
    if kernel.CAPTURABLE:
        backends.warm_up(backend.kernel, layer.spec, shapes_of(weights))
    capture = kernel.CAPTURABLE and backend.exchange.capturable
    return custom_call(layer.forward, results, (x, ids, gates), weights, capture=capture)[0]


def backward(backend: MoeBackend, experts: Experts, tokens: tuple[jax.Array, ...]) -> Any:
    """From x, ids, gates and the result's gradient: the gradients of x and of the gates.

    With several ranks, also those four as this rank received them, so that `weight_gradients` need not communicate.
    """
    x, ids, gates, _ = tokens
    (layer, weights), ranks = _layer(backend, x, ids, experts), backend.exchange.ranks
    received = tuple(jax.ShapeDtypeStruct((ranks * len(x), each.shape[1]), each.dtype) for each in tokens if ranks > 1)
    return custom_call(layer.backward, (*shapes_of((x, gates)), received), tokens, weights, capture=False)


def weight_gradients(backend: MoeBackend, experts: Experts, rows: tuple[jax.Array, ...]) -> Weights:
    """Packed matrices get None."""
    layer, weights = _layer(backend._replace(exchange=Identity()), rows[0], rows[1], experts)
    trainable = tuple(each if each.scales is None else Projection(None, None, each.bias) for each in weights)
    return custom_call(layer.weight_gradients, shapes_of(trainable), rows, weights, capture=False)
