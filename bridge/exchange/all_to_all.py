"""The exchange over `torch.distributed`: any number of ranks, on CPUs or GPUs, and the baseline for DeepEP."""

import torch
import torch.distributed as dist

from bridge.exchange.base import Delivery
from bridge.spec import NO_EXPERT, Routed


class AllToAll:
    """With fixed sizes, each rank needs room for every token of every rank. So all are sent, and ids mask the rest."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.ranks = group.size()
        self.capturable = dist.get_backend(group) == "nccl"
        self._group = group
        self._rank = group.rank()

        # NCCL connects at the first call, which a graph cannot.
        self._swap(torch.zeros(self.ranks, device=device))

    def dispatch(self, tokens: Routed[torch.Tensor], experts: int, out: torch.Tensor) -> Delivery:
        x = self._gather(tokens.x)

        # The ids and the gates' bits travel in one message.
        routing = torch.cat([tokens.ids, tokens.gates.view(torch.int32)], dim=1)
        ids, gate_bits = self._gather(routing).chunk(2, dim=1)
        gates = gate_bits.contiguous().view(torch.float32)

        local_ids = ids - self._rank * experts
        is_here = (local_ids >= 0) & (local_ids < experts)
        local_ids = torch.where(is_here, local_ids, NO_EXPERT)
        return Delivery(Routed(x, local_ids, gates), results=torch.empty_like(x))

    def combine(
        self, delivery: Delivery, out: torch.Tensor, per_pair: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        out.copy_(self._sum_at_owners(delivery.results))
        return None if per_pair is None else self._sum_at_owners(per_pair)

    def _gather(self, rows: torch.Tensor) -> torch.Tensor:
        """From [tokens, width] to every rank's rows, [ranks * tokens, width]."""
        return self._swap(rows.repeat(self.ranks, 1))

    def _sum_at_owners(self, rows: torch.Tensor) -> torch.Tensor:
        """From [ranks * tokens, width] to the sum of what every rank has for this one's tokens, [tokens, width]."""
        by_rank = self._swap(rows).unflatten(0, (self.ranks, -1))
        return by_rank.sum(0, dtype=torch.float32)

    def _swap(self, blocks: torch.Tensor) -> torch.Tensor:
        """Block r of the rows goes to rank r."""
        received = torch.empty_like(blocks)
        dist.all_to_all_single(received, blocks, group=self._group)
        return received
