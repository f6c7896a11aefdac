"""Checks that `batch_invariant` holds on this card, for a small seeded model."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from jax_moe.checkpoint.loading import build
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.tools.weights import seeded

# The pieces take kernels of different sizes. The last ones have enough keys to be split.
_PIECES = (2070, 40, 1, 1)


def unequal_tokens() -> tuple[int, int]:
    """Return how many tokens get other logits in pieces than in one pass, and how many were compared."""
    with tempfile.TemporaryDirectory() as folder:
        seeded.write(Path(folder), "small", layers=2)
        checkpoint = Checkpoint(folder)
        checkpoint.seeded = False  # Nobody reads its output, so it needs no warning.
        model = build(checkpoint, "bfloat16", "ogs", batch_invariant=True)

    total = sum(_PIECES)
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, total))
    cache = model.init_cache(1, total)
    pieces = []
    for start, end in itertools.pairwise(np.cumsum([0, *_PIECES])):
        logits, cache = model.step(tokens[:, start:end], cache)
        pieces.append(logits)
    return int((np.concatenate(pieces, axis=1) != np.asarray(model(tokens))).any(axis=2).sum()), total
