"""One front end for the engines of all ranks: rank 0 takes every request, and hands each to the least busy rank.

Before each step the ranks swap mail. Rank 0 sends new requests and cancellations; the others send their new tokens.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax_moe.engine.core import Engine
from jax_moe.engine.request import Request
from jax_moe.engine.sizing import Options
from jax_moe.model import Model
from jax_moe.params import SamplingParams

_SAMPLING = ("temperature", "top_k", "top_p")


class Leader(Engine):
    """Rank 0's engine. A request that runs elsewhere is mirrored here, without logprobs or routing."""

    def __init__(self, model: Model, options: Options, seed: int | None) -> None:
        super().__init__(model, options, seed)
        self._numbers = itertools.count()
        self._mirrors: dict[int, Request] = {}
        self._placed: dict[Request, tuple[int, int]] = {}  # Its rank and its number.
        self._load = [0] * self.team.size
        self._mail: list[list[Any]] = []

    @property
    def hungry(self) -> bool:
        return min(self._load) < self.limits.seats + self.limits.tiles

    def compile_for(self, work: Sequence[tuple[int, SamplingParams]], progress: bool) -> None:
        # Enough to cover any rank's share.
        share = sorted(work, key=lambda each: -each[0])[: -(-len(work) // self.team.size)]
        self.team.share([["compile", [(length, _settings(params)) for length, params in share]]])
        super().compile_for(share, progress)

    def submit(self, request: Request) -> None:
        rank, number = self._load.index(min(self._load)), next(self._numbers)
        self._load[rank] += 1
        self._placed[request] = rank, number
        if rank == 0:
            super().submit(request)
        else:
            self._mirrors[number] = request
            fields = request.tokens, _settings(request.params), request.seed, request.max_length, [*request.stop_ids]
            self._mail.append(["add", rank, number, *fields])

    def finish(self, request: Request, reason: str) -> None:
        if request not in self._placed:
            return
        rank, number = self._forget(request)
        if rank == 0:
            super().finish(request, reason)
        else:
            request.finish_reason = reason
            self._mail.append(["finish", rank, number])

    def step(self) -> list[Request] | None:
        mail, self._mail, advanced = self._mail, [], []
        for number, token, reason in itertools.chain(*filter(None, self.team.share(mail or None)[1:])):
            if request := self._mirrors.get(number):
                request.tokens.append(token)
                request.finish_reason = reason
                advanced.append(request)
        own = super().step()
        advanced += own or []
        for request in advanced:
            if request.finish_reason:
                self._forget(request)
        return None if own is None and not advanced else advanced

    def dismiss(self) -> None:
        """Let the other ranks return from `follow`."""
        self.team.share([["dismiss"]])

    def _forget(self, request: Request) -> tuple[int, int]:
        rank, number = self._placed.pop(request)
        self._load[rank] -= 1
        self._mirrors.pop(number, None)
        return rank, number


def _settings(params: SamplingParams) -> dict[str, Any]:
    return {name: getattr(params, name) for name in _SAMPLING}


def follow(engine: Engine) -> None:
    """Run what the `Leader` sends, until it dismisses this rank."""
    requests: dict[int, Request] = {}
    numbers: dict[Request, int] = {}
    news: list[Any] = []
    while True:
        mail, news = engine.team.share(news or None)[0] or [], []
        if mail and mail[0][0] == "dismiss":
            return
        if mail and mail[0][0] == "compile":
            engine.compile_for([(length, SamplingParams(**params)) for length, params in mail[0][1]], progress=False)
            continue
        for verb, _, number, *fields in (letter for letter in mail if letter[1] == engine.team.rank):
            if verb == "add":
                tokens, params, seed, max_length, stop_ids = fields
                request = Request(tokens, len(tokens), SamplingParams(**params), seed, max_length, frozenset(stop_ids))
                requests[number], numbers[request] = request, number
                engine.submit(request)
            elif number in requests:
                del numbers[requests[number]]
                engine.finish(requests.pop(number), "abort")
        for request in engine.step() or []:
            news.append((numbers[request], request.tokens[-1], request.finish_reason))
            if request.finish_reason:
                del requests[numbers.pop(request)]
