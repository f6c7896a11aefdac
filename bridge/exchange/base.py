"""How tokens reach the rank that holds their experts, and how the results come back."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from bridge.spec import Routed


class Delivery(NamedTuple):
    """What a rank received: always `ranks` times the rows that each sent, so that no count is read on the host."""

    tokens: Routed[torch.Tensor]  # Ids count this rank's experts; they are -1 for other ranks' and in unused rows.
    results: torch.Tensor  # [rows, hidden]: where the kernel writes its result for each of those tokens.
    handle: object = None  # What `combine` needs to send them back. Only the exchange that made it reads it.


class Exchange(Protocol):
    """Moves rows and sums them. It knows nothing of weights, biases or gates. Every rank makes every call."""

    @property
    def ranks(self) -> int: ...

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can record `dispatch` and `combine`."""

    def dispatch(self, tokens: Routed[torch.Tensor], experts: int, out: torch.Tensor) -> Delivery:
        """Send each token to the ranks that hold its experts. The same ids always give the same order of rows.

        Each rank holds `experts` experts. `out` is the tensor that `combine` will be given.
        """

    def combine(
        self, delivery: Delivery, out: torch.Tensor, per_pair: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Leave in `out` [tokens, hidden] each token's sum of its results over the ranks.

        Given `per_pair`, float32 [rows, top_k], returns the same sum of that: [tokens, top_k].
        """


@dataclass(frozen=True)
class Identity:
    """One rank: the kernel reads the caller's tokens, and writes straight into the caller's result."""

    ranks: int = 1
    capturable: bool = True

    def dispatch(self, tokens: Routed[torch.Tensor], experts: int, out: torch.Tensor) -> Delivery:
        return Delivery(tokens, results=out)

    def combine(
        self, delivery: Delivery, out: torch.Tensor, per_pair: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        return per_pair
