"""Finished responses, kept in memory so that a client can fetch one again or go on from it."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from jax_moe.server.errors import ApiError

_BYTES_OF_AN_ENTRY = 512  # For its id and Python's own objects.
_REMEMBERED_REASONS = 10_000
_UNKNOWN = "is not known: responses are kept in memory, so it may be from before a restart, or dropped long ago"


class StoredResponse(NamedTuple):
    """Both are JSON, whose size is known exactly."""

    response: bytes
    conversation: bytes  # All of it, so that dropping one response breaks no later one.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation) + _BYTES_OF_AN_ENTRY


class ResponseStore:
    """When it is full, it drops the response that was used longest ago. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._limit = f"the store's limit of {max_bytes} bytes (--response-store-bytes)"
        self._lock = threading.Lock()
        self._stored: OrderedDict[str, StoredResponse] = OrderedDict()
        self._reasons: OrderedDict[str, str] = OrderedDict()  # Why an id is not stored.

    def put(self, response_id: str, stored: StoredResponse) -> bool:
        """Returns whether it fits."""
        with self._lock:
            if stored.size > self._max_bytes:
                self._remember(response_id, f"was not stored: it is larger than {self._limit}")
                return False

            while self.bytes + stored.size > self._max_bytes:
                self._drop(next(iter(self._stored)), f"was dropped for newer ones, to stay within {self._limit}")
            self._stored[response_id] = stored
            self.bytes += stored.size
            return True

    def leave_out(self, response_id: str, reason: str) -> None:
        with self._lock:
            self._remember(response_id, f"was not stored: {reason}")

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        """`param` is the field that gave the id."""
        with self._lock:
            self._require(response_id, param)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._require(response_id, param=None)
            self._drop(response_id, "was deleted")

    def _require(self, response_id: str, param: str | None) -> None:
        if response_id not in self._stored:
            reason = self._reasons.get(response_id, _UNKNOWN)
            raise ApiError(f"the response {response_id!r:.80} {reason}", 404, param=param, code="response_not_found")

    def _drop(self, response_id: str, reason: str) -> None:
        self.bytes -= self._stored.pop(response_id).size
        self._remember(response_id, reason)

    def _remember(self, response_id: str, reason: str) -> None:
        self._reasons[response_id] = reason
        if len(self._reasons) > _REMEMBERED_REASONS:
            self._reasons.popitem(last=False)
