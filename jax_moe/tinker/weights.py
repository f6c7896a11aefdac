"""The weights that sampling clients sample from, and which of them stay in memory."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import ServedAdapter
from jax_moe.tinker.checkpoints import Checkpoint
from jax_moe.tinker.sizes import NO_ADAPTER, AdapterShape

_HOST_SHARE = 0.25  # The share of the host's memory that the weights may take.


@dataclass(eq=False)
class SamplerWeights:
    shape: AdapterShape
    in_memory: ServedAdapter | None = None
    folder: Path | None = None  # If they were saved under a name.

    def adapter(self, engine: Engine) -> ServedAdapter | None:
        """Return the adapter from memory or else from its folder, or None for the base model."""
        if self.in_memory or self.shape == NO_ADAPTER:
            return self.in_memory
        if self.folder is None:
            raise ValueError(
                "this sampling client's weights had no name, and were dropped for newer ones or with their session: "
                "to keep weights, save them with save_weights_for_sampler"
            )
        if not self.folder.exists():
            raise ValueError("this sampling client's checkpoint was deleted or has expired")
        return engine.read_adapter(self.folder)


class RecentWeights:
    """Keeps the weights that were used last in memory.

    A training loop makes a sampling client at every step, and the SDK never says that it is done with one.
    """

    def __init__(self) -> None:
        self.most_bytes = _HOST_SHARE * psutil.virtual_memory().total
        self._bytes: OrderedDict[SamplerWeights, int] = OrderedDict()  # Those used longest ago come first.
        self._saved: dict[Path, SamplerWeights] = {}

    def of_checkpoint(self, checkpoint: Checkpoint) -> SamplerWeights:
        """Return the one object that all clients of this checkpoint share."""
        weights = SamplerWeights(checkpoint.record.run.shape, folder=checkpoint.folder)
        return self._saved.setdefault(checkpoint.folder, weights)

    def add(self, weights: SamplerWeights, adapter: ServedAdapter) -> None:
        weights.in_memory = adapter
        self._bytes[weights] = sum(array.nbytes for array in jax.tree.leaves(adapter.matrices))
        while len(self._bytes) > 1 and sum(self._bytes.values()) > self.most_bytes:
            self.forget(next(iter(self._bytes)))

    def mark_used(self, weights: SamplerWeights) -> None:
        if weights in self._bytes:
            self._bytes.move_to_end(weights)

    def forget(self, weights: SamplerWeights) -> None:
        self._bytes.pop(weights, None)
        weights.in_memory = None
