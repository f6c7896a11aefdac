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


class Route(NamedTuple):
    """What runs the experts, and how tokens reach them."""

    backend: str
    exchange: Exchange


@dataclass(frozen=True)
class _Layer:
    """The torch side."""

    spec: MoeSpec
    route: Route

    def forward(self, results: Any, tokens: tuple[torch.Tensor, ...], weights: Weights) -> None:
        (out, scratch), (backend, exchange) = results, self.route
        delivery = exchange.dispatch(Routed(*tokens), self.spec.experts, out)
        backends.kernel(backend).run(self.spec, delivery.tokens, weights, delivery.results, scratch)
        exchange.combine(delivery, out)

    def backward(self, results: Any, tokens: tuple[torch.Tensor, ...], weights: Weights) -> None:
        (d_x, d_gates, received), (x, ids, gates, d_out), exchange = results, tokens, self.route.exchange
        delivery = exchange.dispatch(Routed(x, ids, gates), self.spec.experts, d_x)
        rows = *delivery.tokens, exchange.dispatch(Routed(d_out, ids, gates), self.spec.experts, d_x).tokens.x
        d_slots = self._recomputed(rows, weights).to_tokens(delivery.results)
        d_gates.copy_(exchange.combine(delivery, d_x, d_slots))
        for target, source in zip(received, rows, strict=False):
            target.copy_(source)

    def weight_gradients(self, results: Weights, rows: tuple[torch.Tensor, ...], weights: Weights) -> None:
        self._recomputed(rows, weights).to_weights(*results)

    def _recomputed(self, rows: tuple[torch.Tensor, ...], weights: Weights) -> Backward:
        return Backward(self.spec, backends.kernel(self.route.backend), Routed(*rows[:3]), weights, rows[3])


def _layer(route: Route, x: jax.Array, ids: jax.Array, experts: Experts) -> tuple[_Layer, Weights]:
    if route.backend == "torch":
        experts = in_checkpoint_order(experts)
    count, hidden, intermediate = sizes(experts)
    spec = MoeSpec(
        tokens=route.exchange.ranks * len(x),
        top_k=ids.shape[1],
        experts=count,
        ranks=route.exchange.ranks,
        hidden=hidden,
        intermediate=intermediate,
        dtype=x.dtype,
        layout=experts.layout,
        alpha=experts.alpha,
        limit=experts.limit,
    )
    return _Layer(spec, route), (experts.gate_up, experts.down)


def forward(route: Route, experts: Experts, tokens: tuple[jax.Array, ...]) -> jax.Array:
    x, ids, gates = tokens
    (layer, weights), kernel = _layer(route, x, ids, experts), backends.kernel(route.backend)
    # Scratch is a result, so that XLA keeps it for as long as a graph can replay into it.
    results = shapes_of(x), kernel.scratch(layer.spec)
    if kernel.CAPTURABLE:
        backends.warm_up(route.backend, layer.spec, shapes_of(weights))
    capture = kernel.CAPTURABLE and route.exchange.capturable
    return custom_call(layer.forward, results, (x, ids, gates), weights, capture=capture)[0]


def backward(route: Route, experts: Experts, tokens: tuple[jax.Array, ...]) -> Any:
    """From x, ids, gates and the result's gradient: the gradients of x and of the gates.

    With several ranks, also those four as this rank received them, so that `weight_gradients` need not communicate.
    """
    x, ids, gates, _ = tokens
    (layer, weights), ranks = _layer(route, x, ids, experts), route.exchange.ranks
    received = tuple(jax.ShapeDtypeStruct((ranks * len(x), each.shape[1]), each.dtype) for each in tokens if ranks > 1)
    return custom_call(layer.backward, (*shapes_of((x, gates)), received), tokens, weights, capture=False)


def weight_gradients(route: Route, experts: Experts, rows: tuple[jax.Array, ...]) -> Weights:
    """Packed matrices get None."""
    layer, weights = _layer(route._replace(exchange=Identity()), rows[0], rows[1], experts)
    trainable = tuple(each if each.scales is None else Projection(None, None, each.bias) for each in weights)
    return custom_call(layer.weight_gradients, shapes_of(trainable), rows, weights, capture=False)
