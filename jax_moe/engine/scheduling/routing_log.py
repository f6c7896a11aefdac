"""The experts of every position that the KV cache holds, so that a cached prefix has its routing too."""

from collections.abc import Sequence

import numpy as np

from jax_moe.config import ModelConfig
from jax_moe.engine.limits import Limits


class RoutingLog:
    """Mirrors the cache's pages on the host, and is written in the order of the device's steps."""

    def __init__(self, config: ModelConfig, limits: Limits) -> None:
        self._page_size = limits.page_size
        shape = (limits.pages, limits.page_size, config.num_layers, config.top_k)
        self._expert_ids = np.zeros(shape, np.min_scalar_type(config.num_experts))

    def write(self, pages: Sequence[int], start: int, expert_ids: np.ndarray) -> None:
        """Record `expert_ids` [positions, layers, top_k] from the position `start` on."""
        self._expert_ids[self._places(pages, start, start + len(expert_ids))] = expert_ids

    def read(self, pages: Sequence[int], start: int, end: int) -> np.ndarray:
        return self._expert_ids[self._places(pages, start, end)].astype(np.int32)

    def _places(self, pages: Sequence[int], start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        first = start // self._page_size
        index, offset = np.divmod(np.arange(start, end), self._page_size)
        return np.array(pages[first : end // self._page_size + 1])[index - first], offset
