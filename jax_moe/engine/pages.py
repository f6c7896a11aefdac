"""Who may use which page of the KV cache.

A full page can be published under a digest of its contents. Requests then share it, and none writes it.
"""

from collections import OrderedDict
from collections.abc import Sequence

from jax_moe.validation import ceil_div


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published pages that nobody uses, the stalest first.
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
        missing = ceil_div(length, self.size) - len(table) - len(shared)
        if missing <= 0 and not shared:
            return True
        if missing + sum(page in self._idle for page in shared) > self.free:
            return False

        for page in shared:
            self._idle.pop(page, None)
        fresh = [self._take() for _ in range(missing)]
        for page in [*shared, *fresh]:
            self._users[page] += 1
            table.append(page)
        return True

    def release(self, table: Sequence[int]) -> None:
        for page in reversed(table):  # So that a prefix outlives what follows it.
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
