"""Which rank gets a request: the one that has most of its prompt cached, unless that one is much busier.

Rank 0 asks no cache. It remembers what it has sent to each rank, and forgets the oldest as that rank's cache would.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.engine.limits import Limits

# A rank is much busier if it has a quarter more requests than the least busy one, and then these.
_SPARE_REQUESTS = 4


class _Placed(NamedTuple):
    rank: int
    tokens: list[int]  # The prompt and the reply so far, with which the conversation's next turn will begin.


class Balancer:
    def __init__(self, limits: Limits, pages: Sequence[int], group_size: int) -> None:
        """`pages` has the size of each rank's cache."""
        self.loads = [0] * len(pages)  # Each rank's unfinished requests.
        self._limits = limits
        self._group_size = group_size
        self._spare_requests = min(_SPARE_REQUESTS, limits.slots // 4)
        self._placed: dict[int, _Placed] = {}
        self._room = [count * limits.page_size // limits.chunk_size for count in pages]
        self._chunks: list[OrderedDict[int, None]] = [OrderedDict() for _ in pages]  # By hash, the stalest first.

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._placed

    def place(self, request_id: int, prompt: Sequence[int]) -> int:
        """Returns its rank."""
        hashes = self._hashes(prompt)
        least = min(self.loads)
        candidates = [rank for rank, load in enumerate(self.loads) if load <= least + least // 4 + self._spare_requests]
        rank = min(candidates, key=lambda rank: (-self._cached(rank, hashes), self.loads[rank], self._group_load(rank)))

        self.loads[rank] += 1
        self._placed[request_id] = _Placed(rank, list(prompt))
        self._remember(rank, hashes)
        return rank

    def extend(self, request_id: int, token_ids: Sequence[int]) -> None:
        self._placed[request_id].tokens.extend(token_ids)

    def finish(self, request_id: int) -> int:
        """Returns the rank that had it."""
        rank, tokens = self._placed.pop(request_id)
        self.loads[rank] -= 1
        self._remember(rank, self._hashes(tokens))
        return rank

    def _group_load(self, rank: int) -> int:
        first = rank - rank % self._group_size
        return sum(self.loads[first : first + self._group_size])

    def _hashes(self, tokens: Sequence[int]) -> list[int]:
        """Of all the tokens up to each chunk's end. A collision could only send a request to the wrong rank."""
        if not self._limits.caches_prefixes:
            return []
        size = self._limits.chunk_size
        hashes = [0]
        for end in range(size, len(tokens), size):  # The last token is never taken from the cache.
            hashes.append(hash((hashes[-1], *tokens[end - size : end])))
        return hashes[1:]

    def _cached(self, rank: int, hashes: Sequence[int]) -> int:
        return next((count for count, each in enumerate(hashes) if each not in self._chunks[rank]), len(hashes))

    def _remember(self, rank: int, hashes: Sequence[int]) -> None:
        chunks = self._chunks[rank]
        for each in reversed(hashes):  # A prefix must outlive what follows it.
            chunks[each] = None
            chunks.move_to_end(each)
        while len(chunks) > self._room[rank]:
            chunks.popitem(last=False)
