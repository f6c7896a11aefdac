"""An exchange without the experts, as a JAX operation for the benchmark."""

from dataclasses import dataclass

import jax
import torch

from bridge.exchange.base import Exchange
from bridge.interop.custom_call import custom_call, shapes_of
from bridge.spec import Routed


@dataclass(frozen=True)
class BareExchange:
    exchange: Exchange
    experts: int  # On each rank.
    combines: bool

    def __call__(self, x: jax.Array, ids: jax.Array, gates: jax.Array, _: None) -> jax.Array:
        return custom_call(self._run, shapes_of(x), x, ids, gates, capture=self.exchange.capturable)

    def _run(self, out: torch.Tensor, *tokens: torch.Tensor) -> None:
        delivery = self.exchange.dispatch(Routed(*tokens), self.experts, out)
        if self.combines:
            self.exchange.combine(delivery._replace(results=delivery.tokens.x), out)
        else:
            out.copy_(tokens[0])
