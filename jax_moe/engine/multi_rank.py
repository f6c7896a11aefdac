"""One front end for the engines of all ranks: rank 0 takes every request, and hands each to the least busy rank.

Before each step the ranks swap commands. Rank 0 sends new requests and cancellations; the others send their new tokens
and their status.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax_moe.distributed.ranks import ranks_of
from jax_moe.engine.engine import Engine, Status
from jax_moe.engine.request import Request
from jax_moe.engine.sizing import Options
from jax_moe.model import Model
from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplingParams

_SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs")


class Coordinator(Engine):
    """Rank 0's engine. A request that runs elsewhere is mirrored here, without its routing."""

    def __init__(self, model: Model, options: Options, seed: int | None) -> None:
        super().__init__(model, options, seed)
        self._numbers = itertools.count()
        self._mirrors: dict[int, Request] = {}
        self._placed: dict[Request, tuple[int, int]] = {}  # Its rank and its number.
        self._load = [0] * self.ranks.size
        self._commands: list[list[Any]] = []
        self._statuses = dict.fromkeys(range(1, self.ranks.size), Status(0, 0, 0, self.limits.pages, 0))

    @property
    def status(self) -> Status:
        return Status(*map(sum, zip(super().status, *self._statuses.values(), strict=True)))

    @property
    def wants_requests(self) -> bool:
        return min(self._load) < self.limits.slots + self.limits.chunks

    def compile_for(self, work: Sequence[tuple[int, SamplingParams]], progress: bool) -> None:
        # Enough to cover any rank's share.
        share = sorted(work, key=lambda each: -each[0])[: -(-len(work) // self.ranks.size)]
        self.ranks.all_gather([["compile", [(length, _settings(params)) for length, params in share]]])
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
            self._commands.append(["add", rank, number, *fields])

    def finish(self, request: Request, reason: str) -> None:
        if request not in self._placed:
            return
        rank, number = self._forget(request)
        if rank == 0:
            super().finish(request, reason)
        else:
            request.finish_reason = reason
            self._commands.append(["finish", rank, number])

    def step(self) -> list[Request] | None:
        commands, self._commands, advanced = self._commands, [], []
        for rank, news in enumerate(self.ranks.all_gather(commands or None)[1:], 1):
            status, *tokens = news or [self._statuses[rank]]
            self._statuses[rank] = Status(*status)
            for number, *fields in tokens:
                if request := self._mirrors.get(number):
                    _take_news(request, *fields)
                    advanced.append(request)
        own = super().step()
        advanced += own or []
        for request in advanced:
            if request.finish_reason:
                self._forget(request)
        return None if own is None and not advanced else advanced

    def shutdown(self) -> None:
        """Let the other ranks return from `follow`."""
        self.ranks.all_gather([["shutdown"]])

    def _forget(self, request: Request) -> tuple[int, int]:
        rank, number = self._placed.pop(request)
        self._load[rank] -= 1
        self._mirrors.pop(number, None)
        return rank, number


def _settings(params: SamplingParams) -> dict[str, Any]:
    return {name: getattr(params, name) for name in _SAMPLING}


def _news(request: Request) -> list[Any]:
    """What a step added to the request. The first token brings what is known of the prompt."""
    first = len(request.tokens) == request.prompt_length + 1
    scores = [
        [[(token, each.logprob, each.rank) for token, each in position.items()] for position in positions]
        for positions in (request.logprobs[-1:], request.prompt_logprobs if first else [])
    ]
    return [request.tokens[-1], request.finish_reason, request.cached, *scores]


def _take_news(request: Request, token: int, reason: str | None, cached: int, *scores: Any) -> None:
    for mine, positions in zip((request.logprobs, request.prompt_logprobs), scores, strict=True):
        mine += [{other: Logprob(logprob, rank) for other, logprob, rank in position} for position in positions]
    request.tokens.append(token)
    request.finish_reason, request.cached = reason, cached


def follow(engine: Engine) -> None:
    """Run what the `Coordinator` sends, until it dismisses this rank."""
    requests: dict[int, Request] = {}
    numbers: dict[Request, int] = {}
    news: list[Any] = []
    status = None
    while True:
        changed, status = news or engine.status != status, engine.status
        commands, news = engine.ranks.all_gather([status, *news] if changed else None)[0] or [], []
        if commands and commands[0][0] == "shutdown":
            return
        if commands and commands[0][0] == "compile":
            engine.compile_for(
                [(length, SamplingParams(**params)) for length, params in commands[0][1]], progress=False
            )
            continue
        for verb, _, number, *fields in (letter for letter in commands if letter[1] == engine.ranks.rank):
            if verb == "add":
                tokens, params, seed, max_length, stop_ids = fields
                request = Request(tokens, len(tokens), SamplingParams(**params), seed, max_length, frozenset(stop_ids))
                requests[number], numbers[request] = request, number
                engine.submit(request)
            elif number in requests:
                del numbers[requests[number]]
                engine.finish(requests.pop(number), "abort")
        for request in engine.step() or []:
            news.append((numbers[request], *_news(request)))
            if request.finish_reason:
                del requests[numbers.pop(request)]


def engine_for(model: Model, options: Options, seed: int | None) -> Engine:
    """Rank 0's takes every request. The other ranks give theirs to `follow`."""
    ranks = ranks_of(model.mesh)
    return (Coordinator if ranks.size > 1 and ranks.rank == 0 else Engine)(model, options, seed)
