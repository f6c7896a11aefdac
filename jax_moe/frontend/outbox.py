"""Holds a rank's updates back to send them together, since each costs its receiver far more than a token does."""

import time
from collections.abc import Iterable

from jax_moe.engine.messages import Update

_SECONDS_BETWEEN = 0.01
_SECONDS_PER_STREAM = 0.0004


class Outbox:
    """Releases a request's first and last updates at once. Those in between are joined, and spaced out."""

    def __init__(self, ranks: int) -> None:
        # All ranks send to one receiver, and have about equally many streams.
        self._seconds_per_stream = _SECONDS_PER_STREAM * ranks
        self._has_begun: dict[int, bool] = {}  # For each unfinished request: whether it has had an update.
        self._unsent: dict[int, Update] = {}
        self._sent_at = 0.0

    @property
    def expected(self) -> list[int]:
        """The requests whose last update is still to come."""
        return list(self._has_begun)

    def expect(self, request_id: int) -> None:
        self._has_begun[request_id] = False

    def forget(self, request_id: int) -> None:
        self._has_begun.pop(request_id, None)
        self._unsent.pop(request_id, None)

    def due_after(self, updates: Iterable[Update]) -> list[Update]:
        """Take a step's updates, and return all that should be sent now."""
        due = []
        for update in updates:
            request_id = update.request_id
            joined = self._unsent.setdefault(request_id, update)
            if joined is not update:
                joined.extend(update)

            if update.is_last:
                due.append(joined)
                self.forget(request_id)
            elif not self._has_begun.get(request_id):
                due.append(self._unsent.pop(request_id))
                self._has_begun[request_id] = True

        now = time.monotonic()
        if now - self._sent_at >= max(_SECONDS_BETWEEN, self._seconds_per_stream * len(self._unsent)):
            due += self._unsent.values()
            self._unsent = {}
            self._sent_at = now
        return due
