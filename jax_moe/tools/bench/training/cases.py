"""The training steps that we and the peer are timed on, and how both are timed."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RANK = 16
ALPHA = 32
LEARNING_RATE = 1e-3

_MOST_STEPS = 5
_ENOUGH_SECONDS = 2


class TrainingCase(NamedTuple):
    name: str
    lengths: tuple[int, ...]  # Of the examples, which are packed into one row.
    targets: tuple[str, ...] = ("attention", "experts")

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """Each token's position in its own example, as [tokens]."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    @property
    def segment_ids(self) -> np.ndarray | None:
        """Each token's example, as [1, tokens], or None for a single example."""
        if len(self.lengths) == 1:
            return None
        return np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)[None]

    def token_ids(self, vocab_size: int) -> np.ndarray:
        """Return seeded tokens [1, tokens]."""
        return np.random.default_rng(0).integers(0, vocab_size, (1, self.tokens), np.int32)


DEFAULT_TRAINING_CASE = "lora-step"
TRAINING_CASES = {
    case.name: case
    for case in (
        TrainingCase(DEFAULT_TRAINING_CASE, (2048,), targets=("attention",)),
        TrainingCase("lora-packed", (1931, 377, 1102, 96, 1490, 655, 243, 1287, 530, 481)),  # 8192 in all.
        TrainingCase("lora-32k", (32_768,)),
        TrainingCase("lora-64k", (65_536,)),
        TrainingCase("lora-128k", (131_072,)),
    )
}


class StepTime(NamedTuple):
    seconds: float
    first_loss: float  # New adapters add nothing, so every implementation must find the same.

    @property
    def milliseconds(self) -> float:
        return round(self.seconds * 1e3, 1)


def time_steps(step: Callable[[], float]) -> StepTime:
    """Return the median of a few steps, after one that compiles. `step` waits for its work, and returns its loss."""
    losses = [step()]

    seconds: list[float] = []
    while len(seconds) < _MOST_STEPS and sum(seconds) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)

    if not all(map(math.isfinite, losses)):
        raise RuntimeError(f"the losses of its steps were {losses}, so their time means nothing")
    return StepTime(statistics.median_low(seconds), round(losses[0], 4))
