"""Who may use which page of the KV cache.

A full page can be published under a key for its contents. Requests then share it, and none writes it. It stays after
its last user has gone, until its room is needed.
"""

from collections import OrderedDict
from collections.abc import Iterable


class Pages:
    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        # Published pages that nobody uses, the stalest first. The spare ones are given up before any other.
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._worth_keeping: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._spare) + len(self._kept)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def count_unused(self, pages: Iterable[int]) -> int:
        return sum(not self._users[page] for page in pages)

    def take(self) -> int:
        """Return a page to write. One must be free."""
        if not self._blank:
            self._evict(next(iter(self._spare or self._kept)))
        page = self._blank.pop()
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        """Use a published page. A page that was found once is worth keeping."""
        self._spare.pop(page, None)
        self._kept.pop(page, None)
        self._worth_keeping.add(page)
        self._users[page] += 1

    def release(self, page: int, is_worth_keeping: bool = True) -> None:
        self._users[page] -= 1
        if page in self._key_of and is_worth_keeping:
            self._worth_keeping.add(page)
        if self._users[page]:
            return
        if page not in self._key_of:
            self._blank.append(page)
        else:
            (self._kept if page in self._worth_keeping else self._spare)[page] = None

    def publish(self, page: int, key: bytes) -> None:
        """Let others find the page, unless one with the same contents is in use."""
        other = self._page_of.get(key)
        if other is not None and not self._users[other]:
            self._evict(other)
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def _evict(self, page: int) -> None:
        self._spare.pop(page, None)
        self._kept.pop(page, None)
        self._worth_keeping.discard(page)
        del self._page_of[self._key_of.pop(page)]
        self._blank.append(page)
