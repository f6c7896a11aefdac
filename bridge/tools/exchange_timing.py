"""An exchange without the experts, as a JAX operation for the benchmark."""

from dataclasses import dataclass

import jax
import torch

from bridge.exchange.base import Exchange
from bridge.interop.custom_call import custom_call
from bridge.interop.trees import shapes_of
from bridge.spec import Routed


@dataclass(frozen=True)
class BareExchange:
    """Called like a layer, with None for its weights."""

    exchange: Exchange
    experts: int  # On each rank.
    combines: bool  # Otherwise it only dispatches.

    def __call__(self, x: jax.Array, ids: jax.Array, gates: jax.Array, weights: None) -> jax.Array:
        return custom_call(self._run, shapes_of(x), Routed(x, ids, gates), capture=self.exchange.capturable)

    def _run(self, out: torch.Tensor, tokens: Routed[torch.Tensor]) -> None:
        delivery = self.exchange.dispatch(tokens, self.experts, out)
        if self.combines:
            self.exchange.combine(delivery._replace(results=delivery.tokens.x), out)
        else:
            out.copy_(tokens.x)
