"""A case that fails becomes a row, so that the cases after it still run."""

import logging
from collections.abc import Iterator

from jax_moe.tools.bench.rows import FailureRow, Row

logger = logging.getLogger(__name__)


def or_failure(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """The rows of one case. If it raises, a last row says so."""
    try:
        yield from rows
    except Exception as error:
        # A ValueError is a refusal, which explains itself.
        logger.error("The %s case failed: %s", name, error, exc_info=not isinstance(error, ValueError))
        yield FailureRow(case=name, error=" ".join(str(error).split()) or type(error).__name__)
