"""An exchange around experts so simple that a row's result shows where it has been, and with which gates."""

from dataclasses import dataclass, field

import jax
import torch

from bridge.exchange.base import Exchange
from bridge.interop.custom_call import custom_call, run_on_zeros
from bridge.interop.device import on_gpu
from bridge.interop.trees import shapes_of
from bridge.spec import Routed

FACTORS = 15  # Expert e multiplies its rows by 1 + e % FACTORS.


@dataclass(eq=False)
class ExchangeProbe:
    exchange: Exchange
    experts: int  # On each rank.
    rank: int  # In its group.
    capture: bool
    python_calls: int = field(default=0, init=False)

    def warm_up(self, tokens: Routed[jax.Array]) -> None:
        """Every rank of the group must call this."""
        if on_gpu():
            run_on_zeros(self._run_idle, shapes_of(tokens.x), shapes_of(tokens))

    def __call__(self, tokens: Routed[jax.Array]) -> jax.Array:
        return custom_call(self._run, shapes_of(tokens.x), tokens, capture=self.capture)

    def _run_idle(self, out: torch.Tensor, tokens: Routed[torch.Tensor]) -> None:
        tokens.ids.fill_(-1)
        self._run(out, tokens)

    def _run(self, out: torch.Tensor, tokens: Routed[torch.Tensor]) -> None:
        self.python_calls += 1
        delivery = self.exchange.dispatch(tokens, self.experts, out)
        x, ids, gates, _ = delivery.tokens

        factors = 1 + (ids + self.rank * self.experts) % FACTORS
        scale = torch.where(ids >= 0, gates * factors, 0).sum(1, keepdim=True)
        delivery.results.copy_(x * scale)
        self.exchange.combine(delivery, out)
