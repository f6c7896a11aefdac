"""The engine's loop: plan and launch the next step, then read the last one while the device works."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax_moe.engine import batch
from jax_moe.engine.request import Request
from jax_moe.engine.runner import Flight, Runner, mode_of
from jax_moe.engine.scheduler import Row, Scheduler
from jax_moe.engine.sizing import Options, choose_limits
from jax_moe.engine.steps import NOT_FINITE, Mode
from jax_moe.model import Model
from jax_moe.outputs import Logprob
from jax_moe.params import SamplingParams
from jax_moe.prompts import check_token_ids


@dataclass
class Counters:
    """Over the steps that only decode."""

    steps: int = 0
    experts_used: float = 0.0  # The sum over the steps of the distinct experts in an average layer.


def _logprobs(scores: Any, at: Any, token: int, count: int) -> dict[int, Logprob]:
    top = zip(scores.top_ids[at][:count].tolist(), scores.top_logprobs[at][:count].tolist(), strict=True)
    others = {other: Logprob(logprob, rank) for rank, (other, logprob) in enumerate(top, 1) if other != token}
    return {token: Logprob(float(scores.logprob[at]), int(scores.rank[at])), **others}


class Engine:
    """Tokens in, tokens out. One thread at a time may use it."""

    def __init__(self, model: Model, options: Options, seed: int | None) -> None:
        self.config, self.tokenizer = model.config, model._tokenizer
        self.limits = choose_limits(model, options)
        self.scheduler = Scheduler(self.limits)
        self.counters = Counters()
        self._runner = Runner(model, self.limits, capture=not options.enforce_eager)
        self._seeds = random.Random(seed)
        self._flight: Flight | None = None
        self._broken = False

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._flight)

    def check(self, prompt: Sequence[int]) -> None:
        context = self.limits.context
        if context <= len(prompt) < self.config.context_length:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, but max_model_len and the KV cache allow a context of {context}"
            )
        check_token_ids(prompt, self.config)

    def add(self, prompt: Sequence[int], params: SamplingParams, choice: int = 0) -> Request:
        """Queue one completion of a prompt that has passed `check`."""
        seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed) + choice
        request = Request.new(prompt, params, seed, self.limits.context, self.tokenizer.stop_ids)
        self.scheduler.add(request)
        return request

    def compile_for(self, work: Sequence[tuple[int, SamplingParams]], progress: bool) -> None:
        """Compile what these prompt lengths and settings are likely to need. Anything else compiles when it is met."""
        requests = sum(params.n for _, params in work)
        tiles = sum(-(-length // self.limits.tile) * params.n for length, params in work)
        buckets = self.limits.buckets(requests, tiles)
        if tiles <= self.limits.tiles and requests <= self.limits.seats:  # The first step takes every prompt.
            buckets = [bucket for bucket in buckets if not bucket.tiles] + [self.limits.bucket(0, tiles)]
        settings = {params for _, params in work}
        modes: set[Mode] = {mode_of(settings), *(mode_of([params]) for params in settings)}
        self._runner.compile(buckets, modes, progress)

    def step(self) -> list[Request]:
        """Returns the requests that got a token. If the step fails, every request is dropped and the error raised."""
        if self._broken:  # Not done at the failure, when its traceback still held the old cache.
            self._runner.reset()
            self._broken = False
        try:
            plan = self.scheduler.schedule()
            previous, self._flight = self._flight, self._runner.launch(plan) if any(plan) else None
            return self._land(previous) if previous else []
        except BaseException:
            self._drop_everything()
            raise

    def _land(self, flight: Flight) -> list[Request]:
        sampled, prompt_scores = self._runner.collect(flight)
        if not flight.plan.tiles:
            self.counters.steps += 1
            self.counters.experts_used += float(sampled.experts_used)
        for index, row in enumerate(flight.plan.tiles):
            self._keep_prompt_logprobs(row, index, prompt_scores)

        advanced, tokens = [], sampled.tokens.tolist()
        for index, (request, _, _, samples) in batch.placed(flight.plan, flight.bucket):
            if not samples or request.finish_reason:
                continue
            if tokens[index] == NOT_FINITE:
                raise FloatingPointError("the model's output is not finite: its weights hold NaN, or overflow")
            if request.params.logprobs is not None:
                request.logprobs.append(_logprobs(sampled.scores, index, tokens[index], request.params.logprobs))
            self.scheduler.accept(request, tokens[index])
            advanced.append(request)
        return advanced

    def _keep_prompt_logprobs(self, row: Row, tile: int, scores: Any) -> None:
        request, count = row.request, row.request.params.prompt_logprobs
        if count is None or request.finish_reason:
            return
        # A preempted request passes positions that it has scored before.
        for position in range(len(request.prompt_logprobs), min(row.start + row.length, request.prompt_length - 1)):
            at = tile, position - row.start
            request.prompt_logprobs.append(_logprobs(scores, at, request.tokens[position + 1], count))

    def _drop_everything(self) -> None:
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            request.finish_reason = request.finish_reason or "abort"
        self.scheduler, self._flight, self._broken = Scheduler(self.limits), None, True
