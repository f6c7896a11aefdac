"""Decides what each step runs. Plain host code: it never needs a token's value, so it can run a step ahead.

First come, first served: `running` and then `waiting` are always in order of arrival, and only the youngest running
request is ever preempted. The oldest fits the cache on its own, so it always advances, and nothing starves.
"""

from collections import deque
from typing import NamedTuple

from jax_moe.engine.limits import Limits
from jax_moe.engine.pages import Pages
from jax_moe.engine.request import Request


class Row(NamedTuple):
    request: Request
    start: int
    length: int
    samples: bool  # Whether it ends at the request's last token, and so yields a new one.


class Plan(NamedTuple):
    decodes: list[Row]
    tiles: list[Row]


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages = Pages(limits.pages, limits.page_size)
        self.free_seats = list(reversed(range(limits.seats)))
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> Plan:
        """Plan the next step, and count it as run."""
        return Plan(self._decodes(), self._tiles())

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
        if request.seat is None:
            self.waiting.remove(request)
        else:
            self._unseat(request)

    def _decodes(self) -> list[Row]:
        rows = []
        for request in list(self.running):
            if request.decoding and request.computed + 1 < request.max_length and self._make_room(request):
                rows.append(Row(request, request.computed, 1, True))
                request.computed += 1
                request.pending += 1
        return rows

    def _make_room(self, request: Request) -> bool:
        while not self.pages.grow(request.pages, request.computed + 1):
            youngest = self.running[-1]
            self._unseat(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is request:
                return False
        return True

    def _tiles(self) -> list[Row]:
        rows: list[Row] = []
        request = next((request for request in self.running if not request.decoding), None)
        while len(rows) < self.limits.tiles and (request := request or self._admit()):
            length = min(self.limits.tile, len(request.tokens) - request.computed)
            last = request.computed + length == len(request.tokens)
            rows.append(Row(request, request.computed, length, last))
            request.computed += length
            if last:
                request.decoding = True
                request.pending += 1
                request = None
        return rows

    def _admit(self) -> Request | None:
        if not self.waiting or not self.free_seats:
            return None
        request = self.waiting[0]
        # A preempted request is computed again from its tokens, so the host must have them all. Pages for the whole
        # prompt are taken now, or a half-done prompt could be preempted over and over.
        if request.pending or not self.pages.grow(request.pages, len(request.tokens)):
            return None
        request.seat = self.free_seats.pop()
        self.running.append(self.waiting.popleft())
        return request

    def _unseat(self, request: Request) -> None:
        assert request.seat is not None
        self.running.remove(request)
        self.pages.release(request.pages)
        self.free_seats.append(request.seat)
        request.seat, request.computed, request.decoding = None, 0, False
