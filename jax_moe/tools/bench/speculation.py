"""The drafters of the speculative cases. A seeded head predicts nothing, so their acceptance is synthetic."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jax_moe.config import ModelConfig
from jax_moe.textfile import JsonObject
from jax_moe.tools.bench import seeded
from jax_moe.tools.bench.cases import Speculation


@contextmanager
def config_of(speculation: Speculation | None, model: ModelConfig) -> Iterator[JsonObject | None]:
    """A `speculative_config`, for us or for vLLM. Its head, if it has one, lasts until the context ends."""
    if speculation is None:
        yield None
        return

    config: JsonObject = {
        "method": speculation.method,
        "num_speculative_tokens": speculation.drafts,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": speculation.acceptance_length,
    }
    if speculation.method == "ngram":
        yield config
        return

    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        seeded.write_draft_head(Path(folder), model)
        yield config | {"model": folder}
