"""Which beginnings of earlier requests the KV cache still holds.

A full page is known by a digest of every token up to its end. Layers with a window have no pages, so a prefix also
needs a snapshot: a spare ring that keeps the window at the prefix's end.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.engine.limits import Limits
from jax_moe.engine.pages import Pages
from jax_moe.engine.request import Request


class CachedPrefix(NamedTuple):
    pages: Sequence[int] = ()
    snapshot: int | None = None


class PrefixCache:
    def __init__(self, limits: Limits, pages: Pages) -> None:
        self._limits = limits
        self._pages = pages
        self._blank_snapshots = list(range(limits.slots, limits.rings))
        self._snapshot_of: OrderedDict[bytes, int] = OrderedDict()  # By its last page's digest, the stalest first.

    def find(self, request: Request) -> CachedPrefix:
        """The most whole chunks that the request need not compute."""
        if not self._limits.caches_prefixes:
            return CachedPrefix()
        self._extend_digests(request)
        pages = self._pages.known(request.digests[: request.skippable // self._pages.size])

        in_chunk = self._limits.chunk_size // self._pages.size
        for count in range(len(pages) // in_chunk * in_chunk, 0, -in_chunk):
            snapshot = self._find_snapshot(request.digests[count - 1])
            if snapshot is not None or not self._limits.snapshots:
                return CachedPrefix(pages[:count], snapshot)
        return CachedPrefix()

    def take_snapshot(self, request: Request, start: int, length: int) -> int | None:
        """A ring for the window at the end of a chunk, if it needs one. The ring is nobody's until it is published."""
        if not self._limits.snapshots or length < self._limits.chunk_size:
            return None
        if self._find_snapshot(request.digests[(start + length) // self._pages.size - 1]) is not None:
            return None

        if self._blank_snapshots:
            return self._blank_snapshots.pop()
        if self._snapshot_of:
            return self._snapshot_of.popitem(last=False)[1]
        return None

    def publish(self, request: Request, start: int, length: int, snapshot: int | None) -> None:
        """Let later requests find the full pages of a chunk, and the snapshot at its end."""
        if not self._limits.caches_prefixes:
            return
        end = (start + length) // self._pages.size
        for index in range(start // self._pages.size, end):
            self._pages.publish(request.pages[index], request.digests[index])

        if snapshot is not None and self._snapshot_of.setdefault(request.digests[end - 1], snapshot) != snapshot:
            self._blank_snapshots.append(snapshot)

    def _find_snapshot(self, digest: bytes) -> int | None:
        if digest in self._snapshot_of:
            self._snapshot_of.move_to_end(digest)
        return self._snapshot_of.get(digest)

    def _extend_digests(self, request: Request) -> None:
        size = self._pages.size
        for first in range(len(request.digests) * size, len(request.tokens) - size + 1, size):
            before = request.digests[-1] if request.digests else b""
            page = array("i", request.tokens[first : first + size]).tobytes()
            request.digests.append(hashlib.sha256(before + page).digest())
