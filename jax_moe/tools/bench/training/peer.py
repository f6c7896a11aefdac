"""Runs the training cases through `transformers` and `peft`, before JAX has taken the GPU's memory."""

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

from jax_moe.textfile import JsonObject
from jax_moe.tools.bench.rows import LoraPeerRow, Row, or_failure
from jax_moe.tools.bench.training.cases import ALPHA, LEARNING_RATE, RANK, StepTime, TrainingCase, time_steps

if TYPE_CHECKING:
    from bridge.tools.peft_trainer import PeftTrainer

logger = logging.getLogger(__name__)


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise ImportError("the peer needs transformers and peft: pip install 'transformers>=5.17' 'peft>=0.22'")


def rows(checkpoint: str, cases: Sequence[TrainingCase], dtype: str | None, arguments: JsonObject) -> Iterator[Row]:
    """Yield a row for each case. `arguments` go to `from_pretrained`, in place of those that are chosen for it."""
    from bridge.tools import peft_trainer

    trainer = peft_trainer.load(checkpoint, dtype, arguments)
    for case in cases:
        yield from or_failure(f"{case.name}, transformers", _rows_of(trainer, case))


def milliseconds(rows: Sequence[Row], case: TrainingCase) -> float | None:
    """Return the peer's time for the case, if it has one."""
    times = [row.get("peer_ms") for row in rows if (row["case"], row.get("tokens")) == (case.name, case.tokens)]
    return next((time for time in times if isinstance(time, float)), None)


def _rows_of(trainer: "PeftTrainer | None", case: TrainingCase) -> Iterator[LoraPeerRow]:
    time, settings = _measure(trainer, case) if trainer else (None, "its dense weights alone do not fit")
    yield LoraPeerRow(
        case=case.name,
        tokens=case.tokens,
        fits=time is not None,
        peer_ms=time.milliseconds if time else None,
        peer_tok_per_s=round(case.tokens / time.seconds) if time else None,
        peak_GB=trainer.peak_gigabytes() if trainer and time else None,
        loss=time.first_loss if time else None,
        trainer=f"transformers {version('transformers')}, peft {version('peft')}",
        settings=settings,
    )


def _measure(trainer: "PeftTrainer", case: TrainingCase) -> tuple[StepTime | None, str]:
    """Time the case with the fastest settings that fit, and return those too. The time is None if none fit."""
    from bridge.tools.peft_trainer import SAVINGS, OutOfMemoryError

    trainer.forget_compiled_kernels()
    for savings in SAVINGS:
        settings = trainer.describe(savings)
        try:
            batch = trainer.batch(case.token_ids(trainer.vocab_size), case.positions)
            with trainer.training(batch, case.targets, RANK, ALPHA, LEARNING_RATE, savings) as step:
                return time_steps(step), settings
        except OutOfMemoryError:
            logger.info("transformers ran out of memory in %s, with %s", case.name, settings)
    return None, settings
