"""Decides what each step runs. Plain host code: it never needs a token's value, so it can run steps ahead.

First come, first served: `running` and then `waiting` are always in order of arrival, and only the youngest running
request is ever preempted. The oldest fits the cache on its own, so it always advances, and nothing starves.
"""

from collections import deque
from typing import NamedTuple

from jax_moe.engine.limits import Limits
from jax_moe.engine.pages import Pages, Snapshots, extend_digests
from jax_moe.engine.request import Request


class ScheduledChunk(NamedTuple):
    request: Request
    start: int
    length: int
    samples: bool  # Whether it ends at the request's last token, and so yields a new one.
    restore: int | None = None  # The snapshot that its request's rings start from.
    save: int | None = None  # The snapshot that keeps the window at its end.


class Plan(NamedTuple):
    decodes: list[ScheduledChunk]
    chunks: list[ScheduledChunk]


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = Pages(limits.pages, limits.page_size)
        self._snapshots = Snapshots(range(limits.slots, limits.rings))
        self.free_slots = list(reversed(range(limits.slots)))
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> Plan:
        """Plan the next step, and count it as run."""
        plan = Plan(self._decodes(), self._chunks())
        for row in plan.chunks:  # Only now: a step restores its snapshots before it saves any.
            self._publish(row)
        return plan

    def extend(self, plan: Plan) -> bool:
        """Make a burst of the step just planned, if one request is all there is and it has that far to go."""
        if self.waiting or len(self.running) != 1 or not plan.decodes:
            return False
        request, more = self.running[0], self.limits.burst - 1
        if request.computed + more >= request.max_length or not self.pages.grow(request.pages, request.computed + more):
            return False
        request.computed += more
        request.pending += more
        return True

    def accept(self, request: Request, token: int) -> None:
        """Take a sampled token from the device."""
        request.pending -= 1
        request.tokens.append(token)
        if token in request.stop_ids:
            self.finish(request, "stop")
        elif len(request.tokens) >= request.max_length:
            self.finish(request, "length")

    def finish(self, request: Request, reason: str) -> None:
        """A step in flight may still write the request's pages, but does so before any later step uses them."""
        if request.finish_reason is not None:
            return
        request.finish_reason = reason
        if request.slot is None:
            self.waiting.remove(request)
        else:
            self._release_slot(request)

    def _decodes(self) -> list[ScheduledChunk]:
        rows = []
        for request in list(self.running):
            if request.decoding and request.computed + 1 < request.max_length and self._make_room(request):
                rows.append(ScheduledChunk(request, request.computed, 1, True))
                request.computed += 1
                request.pending += 1
        return rows

    def _make_room(self, request: Request) -> bool:
        while not self.pages.grow(request.pages, request.computed + 1):
            youngest = self.running[-1]
            self._release_slot(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is request:
                return False
        return True

    def _chunks(self) -> list[ScheduledChunk]:
        rows: list[ScheduledChunk] = []
        request = next((request for request in self.running if not request.decoding), None)
        while len(rows) < self.limits.chunks:
            restore = None
            if request is None:
                if not self._can_admit():
                    break
                shared, restore = self._cached_prefix(self.waiting[0])
                if (request := self._admit(shared)) is None:
                    break
            length = min(self.limits.chunk, len(request.tokens) - request.computed)
            last = request.computed + length == len(request.tokens)
            rows.append(
                ScheduledChunk(request, request.computed, length, last, restore, self._ring_to_save(request, length))
            )
            request.computed += length
            if last:
                request.decoding = True
                request.pending += 1
                request = None
        return rows

    def _can_admit(self) -> bool:
        # A preempted request is computed again from its tokens, so the host must have them all.
        return bool(self.waiting and self.free_slots and not self.waiting[0].pending)

    def _admit(self, shared: list[int]) -> Request | None:
        request = self.waiting[0]
        # Pages for the whole prompt are taken now, or a half-done prompt could be preempted over and over.
        if not self.pages.grow(request.pages, len(request.tokens), shared):
            return None
        request.slot, request.computed = self.free_slots.pop(), len(shared) * self.pages.size
        if len(request.tokens) == request.prompt_length:
            request.cached = request.computed
        self.running.append(self.waiting.popleft())
        return request

    def _cached_prefix(self, request: Request) -> tuple[list[int], int | None]:
        """The pages of the most whole chunks that need not be computed, and the snapshot at their end."""
        if not self.limits.caches_prefixes:
            return [], None
        extend_digests(request.digests, request.tokens, self.pages.size)
        pages = self.pages.known(request.digests[: request.skippable // self.pages.size])
        in_chunk = self.limits.chunk // self.pages.size
        for count in range(len(pages) // in_chunk * in_chunk, 0, -in_chunk):
            ring = self._snapshots.find(request.digests[count - 1])
            if ring is not None or not self.limits.snapshots:
                return pages[:count], ring
        return [], None

    def _ring_to_save(self, request: Request, length: int) -> int | None:
        if not self.limits.snapshots or length < self.limits.chunk:
            return None
        digest = request.digests[(request.computed + length) // self.pages.size - 1]
        return self._snapshots.take() if self._snapshots.find(digest) is None else None

    def _publish(self, row: ScheduledChunk) -> None:
        request, end = row.request, (row.start + row.length) // self.pages.size
        if self.limits.caches_prefixes:
            for index in range(row.start // self.pages.size, end):
                self.pages.publish(request.pages[index], request.digests[index])
        if row.save is not None:
            self._snapshots.publish(row.save, request.digests[end - 1])

    def _release_slot(self, request: Request) -> None:
        assert request.slot is not None
        self.running.remove(request)
        self.pages.release(request.pages)
        self.free_slots.append(request.slot)
        request.slot, request.computed, request.decoding = None, 0, False
