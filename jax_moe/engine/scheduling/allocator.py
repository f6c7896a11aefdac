"""Gives requests their pages, and finds the beginnings of earlier requests that the KV cache still holds.

A request has a page for each run of positions in the layers with full attention, and another in the layers with a
window. It releases the latter once the window has passed it. So a cached prefix needs all its pages of the first kind,
but only its last of the second. Those in the middle of a prompt are evicted first.

A prompt's page is published when it is scheduled, so that even the rest of its own step finds it. A reply's page is
published when its tokens reach the host.
"""

import itertools
from collections.abc import Sequence

from jax_moe.engine.limits import Limits
from jax_moe.engine.scheduling.pages import Pages
from jax_moe.engine.scheduling.request import PageTable, Request
from jax_moe.engine.scheduling.tokens import PageHasher
from jax_moe.validation import ceil_div

_WINDOW = b"window"  # Added to a digest, for the key of a window's page.


class Allocator:
    def __init__(self, limits: Limits) -> None:
        self.pages = Pages(limits.pages)
        self._limits = limits
        self._size = limits.page_size
        self._hasher = PageHasher(limits.page_size)

    def admit(self, request: Request) -> bool:
        """Give the request its cached prefix and pages for the rest of its tokens, or return false if there is no room.

        All those pages are taken now, or a half-done prompt could be preempted over and over.
        """
        digests = self._digests(request)[: request.skippable // self._size]
        found = self._find_run(digests)
        cached, window = self._longest_with_window(digests[: len(found)])
        shared = [*found[:cached], *window]

        missing = ceil_div(len(request.tokens), self._size) - cached
        if missing + bool(self._limits.window) + self.pages.count_unused(shared) > self.pages.free:
            return False

        for page in shared:
            self.pages.share(page)
        full = [*found[:cached], *(self.pages.take() for _ in range(missing))]
        # Another request may well end where this one leaves an earlier one, or where its prompt does.
        ends = (len(found), (request.prompt_length - 1) // self._size, request.prompt_length // self._size)
        worth_keeping = {index for end in ends for index in range(self._first_in_window(end), end)}
        request.pages = PageTable(full, dict(enumerate(window, cached - len(window))), cached, worth_keeping)
        request.computed = cached * self._size
        return True

    def grow(self, request: Request, end: int) -> int:
        """Take pages for the positions up to `end`, as far as there are free ones. Return how far that is."""
        table = request.pages
        has_window = self._limits.window is not None
        while table.covered * self._size < end:
            needs_full = table.covered == len(table.full)
            if self.pages.free < needs_full + has_window:
                return table.covered * self._size
            if needs_full:
                table.full.append(self.pages.take())
            if has_window:
                table.window[table.covered] = self.pages.take()
            table.covered += 1
        return end

    def publish(self, request: Request) -> None:
        """Let others find the pages that are full of tokens which the host knows."""
        table = request.pages
        end = min(request.computed, len(request.tokens) - request.decoding) // self._size
        if end <= table.published or not self._limits.caches_prefixes:
            return
        digests = self._digests(request)
        for index in range(table.published, end):
            self.pages.publish(table.full[index], digests[index])
            if index in table.window:
                self.pages.publish(table.window[index], digests[index] + _WINDOW)
        table.published = end

    def release_behind_window(self, request: Request) -> None:
        """Free the pages that the window has passed, except those that a later request with this prefix would need."""
        table = request.pages
        first = self._first_in_window(min(request.computed, len(request.tokens) - 1) // self._size)
        while table.window and (index := next(iter(table.window))) < first:
            self.pages.release(table.window.pop(index), index in table.worth_keeping)

    def release(self, request: Request) -> None:
        """Free the request's pages. A step in flight may still write them, but before any later step uses them."""
        self.release_behind_window(request)
        table = request.pages
        for page in reversed(table.full):  # So that a prefix outlives what follows it.
            self.pages.release(page)

        # The windows at the ends of the prompt and of the reply go last, since the rest is of no use without them.
        digests = request.tokens.digests
        for index in sorted(table.worth_keeping):
            if index < len(digests) and (earlier := self.pages.find(digests[index] + _WINDOW)) is not None:
                self.pages.share(earlier)
                self.pages.release(earlier)
        for page in table.window.values():
            self.pages.release(page)
        request.pages = PageTable()

    def _digests(self, request: Request) -> Sequence[bytes]:
        return self._hasher.digests(request.tokens) if self._limits.caches_prefixes else ()

    def _find_run(self, keys: Sequence[bytes]) -> list[int]:
        """Return the pages of the keys, up to the first that is not there."""
        found = itertools.takewhile(lambda page: page is not None, map(self.pages.find, keys))
        return [page for page in found if page is not None]

    def _longest_with_window(self, digests: Sequence[bytes]) -> tuple[int, list[int]]:
        """Return the most of these pages after which the whole window is cached too, and that window's pages."""
        for count in range(len(digests), 0, -1):
            keys = [digest + _WINDOW for digest in digests[self._first_in_window(count) : count]]
            if len(window := self._find_run(keys)) == len(keys):
                return count, window
        return 0, []

    def _first_in_window(self, index: int) -> int:
        """Return the first page that a query at the start of the page `index` reads, in the layers with a window."""
        return max(index - ceil_div((self._limits.window or 1) - 1, self._size), 0)
