"""The engine's fixed sizes, and the few shapes to which its steps are padded."""

from dataclasses import dataclass
from typing import NamedTuple

from jax_moe.validation import ceil_div

_FINE_BUCKETS_FROM = 16  # Below this, padding costs next to nothing, so buckets are further apart.
_FEW_DECODES = 32
_MOST_VERIFIED = 256  # Tokens in a step with drafts. Beyond that, arithmetic bounds a step, and drafts gain nothing.


class Bucket(NamedTuple):
    """The shape of a step. Each has compiled programs of its own."""

    decodes: int  # Rows of one token, and of its drafts.
    chunks: int  # Rows of up to `Limits.chunk_size` prompt tokens.
    steps: int = 1  # Decode steps in one launch.
    drafts: int = 0  # In each decode, at most.

    @property
    def draws(self) -> int:
        """One for each row, and one more for each draft."""
        return self.decodes * (1 + self.drafts) + self.chunks


def _ladder(most: int) -> list[int]:
    sizes = []
    size = 1
    while size < most:
        sizes.append(size)
        size *= 4 if size < _FINE_BUCKETS_FROM else 2
    return [*sizes, most]


def _round_up(count: int, most: int) -> int:
    return next(size for size in _ladder(most) if size >= count)


@dataclass(frozen=True, kw_only=True)
class Limits:
    slots: int  # Requests that can run at once.
    pages: int
    page_size: int
    chunk_size: int  # Tokens in a prefill chunk: whole pages, and at least a window.
    chunks: int  # In one step.
    context: int  # One request of this length always fits the pages.
    caches_prefixes: bool = False
    snapshots: int = 0  # Rings beyond the slots'. A model that has windows and caches prefixes has some.
    multi_step: int = 1  # Steps that a lone request takes in one launch.
    adapter_places: int = 0  # Adapters that one step can use.
    adapter_rank: int = 0  # Of each place.
    drafts: int = 0  # The most that a request can have in one step.

    @property
    def rings(self) -> int:
        return self.slots + self.snapshots

    @property
    def lookahead(self) -> int:
        """The tokens of one request that a step may have to take back, with the one before them."""
        return self.drafts and 1 + self.drafts

    @property
    def most_verified(self) -> int:
        """The tokens of the largest step with drafts."""
        return min(self.slots * self.lookahead, _MOST_VERIFIED)

    @property
    def table_width(self) -> int:
        return ceil_div(self.context, self.page_size)

    @property
    def largest_bucket(self) -> Bucket:
        return Bucket(self.slots, self.chunks)

    def allows_drafts(self, decodes: int, chunks: int) -> bool:
        return self.drafts > 0 and not chunks and _round_up(decodes, self.slots) * self.lookahead <= _MOST_VERIFIED

    def bucket(self, decodes: int, chunks: int, steps: int = 1, wants_drafts: bool = False) -> Bucket:
        """The smallest bucket that holds a step. Steps with prompts are long, so they pad their decodes coarsely."""
        if wants_drafts and self.allows_drafts(decodes, chunks):
            return Bucket(_round_up(decodes, self.slots), 0, drafts=self.drafts)
        if not chunks:
            return Bucket(_round_up(decodes, self.slots), 0, steps)
        rows = min(_FEW_DECODES, self.slots) if decodes <= _FEW_DECODES else self.slots
        return Bucket(rows, _round_up(chunks, self.chunks))

    def buckets(self, requests: int, chunks: int) -> list[Bucket]:
        """Every bucket that a step can need while `requests` requests run, which have `chunks` chunks in all."""
        requests = min(requests, self.slots)
        chunks = min(chunks, self.chunks)

        buckets = {self.bucket(rows, 0) for rows in range(1, requests + 1)}
        buckets |= {self.bucket(bucket.decodes, 0, wants_drafts=True) for bucket in buckets}
        buckets |= {self.bucket(rows, count) for rows in (0, requests - 1) for count in range(1, chunks + 1)}
        if requests:
            buckets.add(self.bucket(1, 0, self.multi_step))
        return sorted(buckets)
