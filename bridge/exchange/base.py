"""How tokens reach the rank that holds their experts, and how the results come back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from bridge.spec import Routed


class Delivery(NamedTuple):
    """What a rank received: always `ranks` times the rows that each sent, so that no count is read on the host."""

    tokens: Routed  # Ids count this rank's experts; they are -1 for other ranks' experts and in unused rows.
    results: torch.Tensor  # Where the kernel writes one row for each of those tokens.
    handle: Any  # Whatever `combine` needs.


class Exchange(Protocol):
    """Moves rows and sums them. It knows nothing of weights, biases or gates. Every rank makes every call."""

    @property
    def ranks(self) -> int: ...

    @property
    def capturable(self) -> bool: ...

    def dispatch(self, tokens: Routed, experts: int, out: torch.Tensor) -> Delivery:
        """Each rank holds `experts` experts. The same ids always give the same order of rows."""

    def combine(self, delivery: Delivery, out: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor | None:
        """Leave in `out` each token's sum over the ranks. Returns the same sum of `slots`, float32 [rows, top_k]."""


@dataclass(frozen=True)
class Identity:
    """One rank: the kernel reads the caller's tokens, and writes straight into the caller's result."""

    ranks: int = 1
    capturable: bool = True

    def dispatch(self, tokens: Routed, experts: int, out: torch.Tensor) -> Delivery:
        return Delivery(tokens, out, None)

    def combine(self, delivery: Delivery, out: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor | None:
        return slots
