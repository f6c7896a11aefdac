"""The exchange over `torch.distributed`: any number of ranks, on CPUs or GPUs, and the baseline for DeepEP."""

from typing import Any

import torch
import torch.distributed as dist

from bridge.exchange.base import Delivery
from bridge.spec import Routed


class AllToAll:
    """With fixed sizes, each rank needs room for every token of every rank. So all are sent, and ids mask the rest."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._rank, self.ranks = group, group.rank(), group.size()
        self.capturable = dist.get_backend(group) == "nccl"
        self._swap(torch.zeros(self.ranks, device=device))  # NCCL connects at the first call, which a graph cannot.

    def _swap(self, blocks: torch.Tensor) -> torch.Tensor:
        """Block r of the rows goes to rank r."""
        received = torch.empty_like(blocks)
        dist.all_to_all_single(received, blocks, group=self._group)
        return received

    def _sum(self, blocks: torch.Tensor) -> torch.Tensor:
        return self._swap(blocks).unflatten(0, (self.ranks, -1)).sum(0, dtype=torch.float32)

    def dispatch(self, tokens: Routed, experts: int, out: torch.Tensor) -> Delivery:
        x = self._swap(tokens.x.repeat(self.ranks, 1))
        routing = torch.cat([tokens.ids, tokens.gates.view(torch.int32)], dim=1)
        ids, gates = self._swap(routing.repeat(self.ranks, 1)).chunk(2, dim=1)
        ids = ids - self._rank * experts
        ids = torch.where((ids >= 0) & (ids < experts), ids, -1)
        return Delivery(Routed(x, ids, gates.contiguous().view(torch.float32)), torch.empty_like(x), None)

    def combine(self, delivery: Delivery, out: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor | None:
        out.copy_(self._sum(delivery.results))
        return None if slots is None else self._sum(slots)
