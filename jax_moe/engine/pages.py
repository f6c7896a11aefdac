"""Who may use which page of the KV cache, and which prefixes of earlier prompts it still holds.

A full page is known by a digest of every token up to its end. Requests with that prefix share it, and none writes it.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def extend_digests(digests: list[bytes], tokens: Sequence[int], size: int) -> None:
    for first in range(len(digests) * size, len(tokens) - size + 1, size):
        before = digests[-1] if digests else b""
        digests.append(hashlib.sha256(before + array("i", tokens[first : first + size]).tobytes()).digest())


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Known pages that nobody uses, the stalest first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def known(self, digests: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix that is still here."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def grow(self, table: list[int], length: int, shared: Sequence[int] = ()) -> bool:
        """Extend `table` to hold `length` positions, `shared` pages first; or leave it as it is and return False."""
        missing = -(-length // self.size) - len(table) - len(shared)
        if missing <= 0 and not shared:
            return True
        if missing + sum(page in self._idle for page in shared) > self.free:
            return False
        for page in shared:
            self._idle.pop(page, None)
        for page in [*shared, *(self._take() for _ in range(missing))]:
            self._users[page] += 1
            table.append(page)
        return True

    def release(self, table: list[int]) -> None:
        for page in reversed(table):  # So that a prefix outlives what follows it.
            self._users[page] -= 1
            if not self._users[page] and page in self._digest_of:
                self._idle[page] = None
            elif not self._users[page]:
                self._blank.append(page)
        table.clear()

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page


class Snapshots:
    """Spare rings, each with what the windowed layers held at the end of some prefix."""

    def __init__(self, rings: range) -> None:
        self._blank = list(rings)
        self._ring_of: OrderedDict[bytes, int] = OrderedDict()  # The stalest first.

    def find(self, digest: bytes) -> int | None:
        if digest in self._ring_of:
            self._ring_of.move_to_end(digest)
        return self._ring_of.get(digest)

    def take(self) -> int | None:
        """A ring to overwrite. It is nobody's until it is published."""
        if self._blank:
            return self._blank.pop()
        return self._ring_of.popitem(last=False)[1] if self._ring_of else None

    def publish(self, ring: int, digest: bytes) -> None:
        if self._ring_of.setdefault(digest, ring) != ring:
            self._blank.append(ring)
