"""The engine's fixed sizes, and the few shapes to which its steps are padded."""

from dataclasses import dataclass
from typing import NamedTuple

_FINE_BUCKETS_FROM = 16  # Below this, padding costs next to nothing, so buckets are further apart.
_FEW_DECODES = 32


class Bucket(NamedTuple):
    decodes: int  # Rows of one token.
    chunks: int  # Rows of up to `Limits.chunk` prompt tokens.


def _ladder(most: int) -> list[int]:
    sizes, size = [], 1
    while size < most:
        sizes.append(size)
        size *= 4 if size < _FINE_BUCKETS_FROM else 2
    return [*sizes, most]


@dataclass(frozen=True, kw_only=True)
class Limits:
    slots: int  # Requests that can run at once.
    pages: int
    page_size: int
    chunk: int  # Whole pages.
    chunks: int  # In one step.
    context: int  # One request of this length always fits the pages.
    caches_prefixes: bool = False
    snapshots: int = 0  # Rings beyond the slots'. A model that has windows and caches prefixes has some.
    burst: int = 1  # Steps that a lone request takes in one launch.

    @property
    def rings(self) -> int:
        return self.slots + self.snapshots

    @property
    def table_width(self) -> int:
        return -(-self.context // self.page_size)

    def bucket(self, decodes: int, chunks: int) -> Bucket:
        """The smallest bucket that holds a step. Steps with prompts are long, so they pad their decodes coarsely."""
        if not chunks:
            return Bucket(next(size for size in _ladder(self.slots) if size >= decodes), 0)
        rows = min(_FEW_DECODES, self.slots) if decodes <= _FEW_DECODES else self.slots
        return Bucket(rows, next(size for size in _ladder(self.chunks) if size >= chunks))

    def buckets(self, requests: int, chunks: int) -> list[Bucket]:
        """Every bucket that a step can need while `requests` requests run, which have `chunks` chunks in all."""
        requests, chunks = min(requests, self.slots), min(chunks, self.chunks)
        decoding = {self.bucket(rows, 0) for rows in range(1, requests + 1)}
        mixed = {self.bucket(rows, count) for rows in (0, requests - 1) for count in range(1, chunks + 1)}
        return sorted(decoding | mixed)
