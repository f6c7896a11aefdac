"""Counts what stalls a step: compiling, and running the experts' Python instead of replaying a CUDA graph."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import jax

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@contextmanager
def counting_events() -> Iterator[Counter[str]]:
    """Yield how often each of `jax.monitoring`'s events has happened."""
    counts: Counter[str] = Counter()

    def count(event: str, duration_secs: float = 0, **details: str | int) -> None:
        counts[event] += 1

    def count_event(event: str, **details: str | int) -> None:
        count(event)

    jax.monitoring.register_event_listener(count_event)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield counts
    finally:
        jax.monitoring.unregister_event_listener(count_event)
        jax.monitoring.unregister_event_duration_listener(count)
