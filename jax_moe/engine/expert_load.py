"""How evenly the routers spread a group's tokens over its ranks' experts. Each layer waits for the busiest rank."""

import numpy as np

from jax_moe.engine.engine import Engine
from jax_moe.engine.lockstep import Imbalance

_LAUNCHES_BETWEEN = 256  # A look waits for the device, so only a few steps get one.
_MEMORY = 0.9  # A look counts this much less with each later one.


class ExpertLoad:
    def __init__(self, engine: Engine) -> None:
        self.imbalance = Imbalance(_MEMORY)  # Of pairs. Each layer has its own busiest rank.
        self._engine = engine
        self._launches = 0

    def after_step(self) -> None:
        """Every rank of the group must call this after each step."""
        engine = self._engine
        expert_ids = engine.latest_routing()
        if expert_ids is None:
            return

        if self._launches % _LAUNCHES_BETWEEN == 0:
            own = pairs_by_rank(np.array(expert_ids), engine.config.num_experts, engine.group.size)
            pairs = np.sum(engine.group.all_gather(own.tolist()), axis=0)
            self.imbalance.add(float(pairs.max(axis=1).sum()), float(pairs.mean(axis=1).sum()))
        self._launches += 1


def pairs_by_rank(expert_ids: np.ndarray, experts: int, ranks: int) -> np.ndarray:
    """From [tokens, layers, top_k], in which padding is negative, to [layers, ranks]."""
    owners = expert_ids.swapaxes(0, 1) // (experts // ranks)
    return np.stack([np.bincount(layer[layer >= 0], minlength=ranks) for layer in owners])
