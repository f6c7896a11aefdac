"""How tokens reach the rank that holds their experts, and how the results come back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from bridge.spec import Routed


class Delivery(NamedTuple):
    tokens: Routed  # Ids count this rank's experts; they are -1 for other ranks' experts and in unused rows.
    results: torch.Tensor  # Where the kernel writes one row for each of those tokens.
    handle: Any  # Whatever `combine` needs.


class Exchange(Protocol):
    """Moves rows and sums them. It knows nothing of experts, biases or gates."""

    @property
    def capturable(self) -> bool: ...

    def rows(self, tokens: int) -> int:
        """How many rows a delivery has when this rank sends `tokens`. Static, so that no count is read on the host."""

    def dispatch(self, tokens: Routed, out: torch.Tensor) -> Delivery: ...

    def combine(self, delivery: Delivery, out: torch.Tensor) -> None:
        """Leave in `out` each token's sum over the ranks."""


@dataclass(frozen=True)
class Identity:
    """One rank: the kernel reads the caller's tokens, and writes straight into the caller's result."""

    capturable: bool = True

    def rows(self, tokens: int) -> int:
        return tokens

    def dispatch(self, tokens: Routed, out: torch.Tensor) -> Delivery:
        return Delivery(tokens, out, None)

    def combine(self, delivery: Delivery, out: torch.Tensor) -> None:
        pass
