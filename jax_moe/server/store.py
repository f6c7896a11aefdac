"""The in-memory store of finished responses, and of the reasoning that led to each tool call."""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from jax_moe.server.errors import ApiError

_BYTES_OF_AN_ENTRY = 512  # For its id and Python's own objects.
_REMEMBERED_REASONS = 10_000
_UNKNOWN = (
    "is not known to this API key: responses are kept in memory, so it may be from before a restart, or long gone"
)


class ResponseKey(NamedTuple):
    """An id names a response only for the API key that made it."""

    owner: str
    id: str


class StoredResponse(NamedTuple):
    """A response is kept as JSON, so that its size is known exactly."""

    response: bytes
    conversation: bytes  # From its very start, so that dropping one response breaks no later one.
    items: dict[str, bytes]  # The output's items by id, each as a conversation of one message.

    @property
    def size(self) -> int:
        return sum(map(len, [self.response, self.conversation, *self.items, *self.items.values()])) + _BYTES_OF_AN_ENTRY


class _Reasoning(NamedTuple):
    text: str

    @property
    def size(self) -> int:
        return sys.getsizeof(self.text) + _BYTES_OF_AN_ENTRY


class ResponseStore:
    """A thread-safe store. When it is full, the owner who holds the most loses their least recently used entry."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._limit = f"the store's limit of {max_bytes} bytes (--response-store-bytes)"
        self._lock = threading.Lock()
        self._by_owner: dict[str, OrderedDict[ResponseKey, StoredResponse | _Reasoning]] = defaultdict(OrderedDict)
        self._bytes_by_owner: Counter[str] = Counter()
        self._reasons: OrderedDict[ResponseKey, str] = OrderedDict()  # Why a response is not stored.

    def put(self, key: ResponseKey, stored: StoredResponse) -> bool:
        """Store the response if it fits, and return whether it did."""
        with self._lock:
            if stored.size > self._max_bytes:
                self._remember(key, f"was not stored: it is larger than {self._limit}")
                return False

            self._add(key, stored)
            return key in self._by_owner[key.owner]

    def keep_reasoning(self, owner: str, call_id: str, text: str) -> None:
        entry = _Reasoning(text)
        if entry.size <= self._max_bytes:
            with self._lock:
                self._add(ResponseKey(owner, call_id), entry)

    def reasoning_before(self, owner: str, call_id: str) -> str:
        """Return the reasoning that led to a call, or an empty string if none is kept."""
        with self._lock:
            entry = self._use(ResponseKey(owner, call_id))
        return entry.text if isinstance(entry, _Reasoning) else ""

    def leave_out(self, key: ResponseKey, reason: str) -> None:
        """Note why a response is not stored, for a client that asks for it."""
        with self._lock:
            self._remember(key, f"was not stored: {reason}")

    def get(self, key: ResponseKey, param: str | None = None) -> StoredResponse:
        """Return the response, or raise a 404 that names `param` as the field which gave the id."""
        with self._lock:
            return self._require(key, param)

    def delete(self, key: ResponseKey) -> None:
        with self._lock:
            self._require(key, param=None)
            self._drop(key, "was deleted")

    def _add(self, key: ResponseKey, entry: StoredResponse | _Reasoning) -> None:
        self._by_owner[key.owner][key] = entry
        self._count(key, entry.size)
        while self.bytes > self._max_bytes:
            ((owner, _),) = self._bytes_by_owner.most_common(1)
            self._drop(next(iter(self._by_owner[owner])), f"was dropped, to stay within {self._limit}")

    def _use(self, key: ResponseKey) -> StoredResponse | _Reasoning | None:
        entries = self._by_owner[key.owner]
        if key in entries:
            entries.move_to_end(key)
        return entries.get(key)

    def _require(self, key: ResponseKey, param: str | None) -> StoredResponse:
        entry = self._use(key)
        if not isinstance(entry, StoredResponse):
            reason = self._reasons.get(key, _UNKNOWN)
            raise ApiError(f"the response {key.id!r:.80} {reason}", 404, param=param, code="response_not_found")
        return entry

    def _count(self, key: ResponseKey, size: int) -> None:
        self.bytes += size
        self._bytes_by_owner[key.owner] += size

    def _drop(self, key: ResponseKey, reason: str) -> None:
        entry = self._by_owner[key.owner].pop(key)
        self._count(key, -entry.size)
        if isinstance(entry, StoredResponse):
            self._remember(key, reason)

    def _remember(self, key: ResponseKey, reason: str) -> None:
        self._reasons[key] = reason
        if len(self._reasons) > _REMEMBERED_REASONS:
            self._reasons.popitem(last=False)
