"""Chooses each request's rank: the one that has most of its prompt cached, unless that one is much busier.

The balancer asks no cache. It remembers the pages that it has sent to each rank, and forgets them as that cache would.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.engine.limits import Limits
from jax_moe.engine.messages import NewRequest
from jax_moe.engine.scheduling.tokens import PageHasher, Tokens

# A rank is much busier than the least busy one if it has over a quarter more requests, plus this many.
_SPARE_REQUESTS = 4


class _Placed(NamedTuple):
    rank: int
    tokens: Tokens  # The prompt and the reply so far, with which the conversation's next turn will begin.


class Balancer:
    def __init__(self, limits: Limits, pages: Sequence[int], group_size: int) -> None:
        """`pages` has the size of each rank's cache."""
        self.loads = [0] * len(pages)  # Each rank's unfinished requests.
        self._limits = limits
        self._group_size = group_size
        self._spare_requests = min(_SPARE_REQUESTS, limits.slots // 4)
        self._placed: dict[int, _Placed] = {}
        self._hasher = PageHasher(limits.page_size)
        self._capacities = pages
        self._pages: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in pages]  # Digests, the oldest first.

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._placed

    def place(self, new: NewRequest) -> int:
        """Choose the request's rank."""
        tokens = Tokens(new)
        digests = self._digests(tokens)
        least = min(self.loads)
        candidates = [rank for rank, load in enumerate(self.loads) if load <= least + least // 4 + self._spare_requests]
        rank = min(
            candidates, key=lambda rank: (-self._cached_pages(rank, digests), self.loads[rank], self._group_load(rank))
        )

        self.loads[rank] += 1
        self._placed[new.request_id] = _Placed(rank, tokens)
        self._remember(rank, digests)
        return rank

    def rank_of(self, request_id: int) -> int:
        return self._placed[request_id].rank

    def extend(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._placed[request_id].tokens.reply.extend(token_ids)

    def finish(self, request_id: int) -> int:
        """Forget the request, and return its rank."""
        rank, tokens = self._placed.pop(request_id)
        self.loads[rank] -= 1
        self._remember(rank, self._digests(tokens))
        return rank

    def _group_load(self, rank: int) -> int:
        first = rank - rank % self._group_size
        return sum(self.loads[first : first + self._group_size])

    def _digests(self, tokens: Tokens) -> Sequence[bytes]:
        if not self._limits.caches_prefixes or len(self.loads) == 1:
            return []
        # The last token is never taken from the cache.
        return self._hasher.digests(tokens)[: (len(tokens) - 1) // self._limits.page_size]

    def _cached_pages(self, rank: int, digests: Sequence[bytes]) -> int:
        return next((count for count, each in enumerate(digests) if each not in self._pages[rank]), len(digests))

    def _remember(self, rank: int, digests: Sequence[bytes]) -> None:
        pages = self._pages[rank]
        for each in reversed(digests):  # A prefix must outlive what follows it.
            pages[each] = None
            pages.move_to_end(each)
        while len(pages) > self._capacities[rank]:
            pages.popitem(last=False)
