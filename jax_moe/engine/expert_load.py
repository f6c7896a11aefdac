"""How evenly the routers spread a group's tokens over its ranks' experts. Each layer waits for the busiest rank."""

import numpy as np

from jax_moe.engine.engine import Engine

_LAUNCHES_BETWEEN = 256  # A look waits for the device, so only a few steps get one.
_MEMORY = 0.9  # A look counts this much less with each later one.


class ExpertLoad:
    def __init__(self, engine: Engine) -> None:
        self.imbalance = 1.0  # The pairs of the busiest rank in each layer, over those of the mean rank.
        self._engine = engine
        self._launches = 0
        self._busiest_pairs = 0.0
        self._mean_pairs = 0.0

    def after_step(self) -> None:
        """Every rank of the group must call this after each step."""
        engine = self._engine
        expert_ids = engine.latest_routing()
        if expert_ids is None:
            return

        if self._launches % _LAUNCHES_BETWEEN == 0:
            own = pairs_by_rank(np.array(expert_ids), engine.config.num_experts, engine.group.size)
            self._count(np.sum(engine.group.all_gather(own.tolist()), axis=0))
        self._launches += 1

    def _count(self, pairs: np.ndarray) -> None:
        self._busiest_pairs = _MEMORY * self._busiest_pairs + float(pairs.max(axis=1).sum())
        self._mean_pairs = _MEMORY * self._mean_pairs + float(pairs.mean(axis=1).sum())
        if self._mean_pairs:
            self.imbalance = self._busiest_pairs / self._mean_pairs


def pairs_by_rank(expert_ids: np.ndarray, experts: int, ranks: int) -> np.ndarray:
    """From [tokens, layers, top_k], in which padding is negative, to [layers, ranks]."""
    owners = expert_ids.swapaxes(0, 1) // (experts // ranks)
    return np.stack([np.bincount(layer[layer >= 0], minlength=ranks) for layer in owners])
