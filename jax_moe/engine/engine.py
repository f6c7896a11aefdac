"""The engine's loop: plan and launch the next step, then read the last one while the device works."""

import dataclasses
import gc
import random
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_moe.distributed.ranks import ranks_of
from jax_moe.engine import batch
from jax_moe.engine.limits import Bucket
from jax_moe.engine.request import Request
from jax_moe.engine.runner import PendingStep, Runner, mode_of
from jax_moe.engine.scheduler import Plan, ScheduledChunk, Scheduler
from jax_moe.engine.sizing import Options, choose_limits
from jax_moe.engine.steps import NOT_FINITE, Mode
from jax_moe.model import Model, adapters, sharding
from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.prompts import check_token_ids

# The common ones, and one that covers all others.
_EVERY_MODE = {Mode(), Mode(True), Mode(True, filtered=True), Mode(True, logprobs=True), Mode(True, True, True, True)}


@dataclass
class Counters:
    """Over the steps that only decode."""

    steps: int = 0
    rows: int = 0
    experts_used: float = 0.0  # The sum over the steps of the distinct experts in an average layer.


class Status(NamedTuple):
    running: int
    waiting: int
    used_pages: int  # Not those that only the prefix cache holds.
    pages: int
    preemptions: int


def _logprobs(scores: Any, at: Any, token: int, count: int) -> dict[int, Logprob]:
    top = zip(scores.top_ids[at][:count].tolist(), scores.top_logprobs[at][:count].tolist(), strict=True)
    others = {other: Logprob(logprob, rank) for rank, (other, logprob) in enumerate(top, 1) if other != token}
    return {token: Logprob(float(scores.logprob[at]), int(scores.rank[at])), **others}


def _own_weights(model: Model) -> Model:
    return sharding.own_part(adapters.merged(model), model.mesh)


class Engine:
    """Tokens in, tokens out. One thread at a time may use it. On a mesh, all ranks step in lockstep, busy or not."""

    def __init__(self, model: Model, options: Options, seed: int | None) -> None:
        self.config, self.tokenizer, self.ranks = model.config, model.tokenizer, ranks_of(model.mesh)
        self.ranks.check_same("other limits", dataclasses.asdict(options))
        weights = _own_weights(model)
        with self.ranks.synchronized():
            limits = choose_limits(weights, options)
        # Free memory differs between ranks, but any of them must be able to take any request.
        self.limits = dataclasses.replace(limits, context=-self.ranks.all_max(-limits.context)[0])
        self._runner = Runner(weights, self.limits, options)
        self.wake_up()
        self.scheduler = Scheduler(self.limits)
        self.counters = Counters()
        self._seeds = random.Random(None if seed is None else f"{seed}/{self.ranks.rank}")
        self._pending: PendingStep | None = None
        self._results: deque[tuple[PendingStep, Any]] = deque()  # A burst's steps are handed out one at a time.

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._pending or self._results)

    @property
    def status(self) -> Status:
        scheduler, pages = self.scheduler, self.limits.pages
        queues = len(scheduler.running), len(scheduler.waiting)
        return Status(*queues, pages - scheduler.pages.free, pages, scheduler.preemptions)

    @property
    def wants_requests(self) -> bool:
        """A short queue is enough to fill a step, and keeps memory flat however many prompts there are."""
        return len(self.scheduler.waiting) < self.limits.chunks

    def update_weights(self, model: Model) -> None:
        self._runner.set_weights(_own_weights(model))
        if self._pending:  # Left by an interrupted call. Its buffers must come back.
            self._runner.collect(self._pending)
        self._drop_requests()  # And with them the prefixes that the old weights cached.

    def sleep(self) -> None:
        self._drop_everything()
        self._asleep = True

    def wake_up(self) -> None:
        self._asleep = False
        with jax.set_mesh(None):
            self._runner.allocate()

    def check(self, prompt: Sequence[int]) -> None:
        if self._asleep:
            raise ValueError("the LLM is asleep: call wake_up() first")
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
        self.submit(request)
        return request

    def submit(self, request: Request) -> None:
        self.scheduler.add(request)

    def finish(self, request: Request, reason: str) -> None:
        self.scheduler.finish(request, reason)

    def compile_for(self, work: Sequence[tuple[int, SamplingParams]], progress: bool) -> None:
        """Compile what these prompt lengths and settings are likely to need. Anything else compiles when it is met."""
        requests, chunks = self.ranks.all_max(
            sum(params.n for _, params in work),
            sum(-(-length // self.limits.chunk) * params.n for length, params in work),
        )
        buckets = self.limits.buckets(requests, chunks)
        if 0 < chunks <= self.limits.chunks and requests <= self.limits.slots:  # The first step takes every prompt.
            buckets = [bucket for bucket in buckets if not bucket.chunks] + [self.limits.bucket(0, chunks)]
        settings = {params for _, params in work}
        self._compile(buckets, {mode_of(settings), *(mode_of([params]) for params in settings)}, progress)

    def warm_up(self, progress: bool, for_any_request: bool = True) -> None:
        """Compile and capture every bucket, for any request or else for greedy ones, so that none waits for that."""
        modes, buckets = _EVERY_MODE if for_any_request else {Mode()}, self.limits.buckets(sys.maxsize, sys.maxsize)
        self._compile(buckets, modes, progress, scores=for_any_request)
        with jax.set_mesh(None):
            # Loading a sampler can evict the graphs, so the last round only captures.
            for mode in (*modes, Mode()):
                for bucket in buckets:
                    self._runner.collect(self._runner.launch(Plan([], []), bucket, mode))
            for mode in filter(self._runner.bursts, modes):
                self._runner.collect(self._runner.launch_burst(Plan([], []), mode))
        self._runner.precompiled |= for_any_request
        # A full collection of what imports and tracing have left would stall every request for a quarter of a second.
        gc.collect()
        gc.freeze()

    def _compile(self, buckets: list[Bucket], modes: set[Mode], progress: bool, scores: bool = False) -> None:
        # Together, since a rank that launched while another compiled could run into DeepEP's timeout.
        with self.ranks.synchronized(), jax.set_mesh(None):
            if buckets:
                self._runner.compile(buckets, modes, progress and self.ranks.rank == 0, scores)

    def step(self) -> list[Request] | None:
        """Returns the requests that got a token, or None if no rank had anything left to do.

        If the step fails, every request is dropped and the error is raised. With several ranks, the job ends.
        """
        try:
            if self._results:
                return self._process_results(*self._results.popleft())
            busy, plan = self.busy, self.scheduler.schedule()
            anyone_busy, decodes, chunks = self.ranks.all_max(busy, *map(len, plan))
            previous, self._pending = self._pending, None
            if decodes or chunks:
                self._pending = self._launch(plan, self.limits.bucket(decodes, chunks))
            if not previous:
                return [] if anyone_busy else None
            self._results.extend((previous, results) for results in self._runner.collect(previous))
            return self._process_results(*self._results.popleft())
        except BaseException as error:
            self.ranks.abort(error)
            self._drop_everything()
            raise

    def _launch(self, plan: Plan, bucket: Bucket) -> PendingStep:
        if not self._runner.is_compiled(bucket):
            self._compile([bucket], set(), progress=False)
        mode = mode_of(row.request.params for rows in plan for row in rows)
        with jax.set_mesh(None):  # The caller's mesh would make these arrays global.
            if self._runner.bursts(mode) and self.scheduler.extend(plan):
                return self._runner.launch_burst(plan, mode)
            return self._runner.launch(plan, bucket, mode)

    def _process_results(self, pending: PendingStep, results: Any) -> list[Request]:
        sampled, prompt_scores, expert_ids = results
        if not pending.bucket.chunks:
            self.counters.steps += 1
            self.counters.rows += len(pending.plan.decodes)
            self.counters.experts_used += float(sampled.experts_used)
        for index, row in enumerate(pending.plan.chunks):
            self._keep_prompt_logprobs(row, index, prompt_scores)
        if expert_ids is not None:
            self._keep_routing(pending, expert_ids)

        advanced, tokens = [], sampled.tokens.tolist()
        for index, (request, _, _, samples, _, _) in batch.placed(pending.plan, pending.bucket):
            if not samples or request.finish_reason:
                continue
            if tokens[index] == NOT_FINITE:
                raise FloatingPointError("the model's output is not finite: its weights hold NaN, or overflow")
            if request.params.logprobs is not None:
                request.logprobs.append(_logprobs(sampled.scores, index, tokens[index], request.params.logprobs))
            self.scheduler.accept(request, tokens[index])
            advanced.append(request)
        return advanced

    def _keep_prompt_logprobs(self, row: ScheduledChunk, chunk: int, scores: Any) -> None:
        request, count = row.request, row.request.params.prompt_logprobs
        if count is None or request.finish_reason:
            return
        # A preempted request passes positions that it has scored before.
        for position in range(len(request.prompt_logprobs), min(row.start + row.length, request.prompt_length - 1)):
            at = chunk, position - row.start
            request.prompt_logprobs.append(_logprobs(scores, at, request.tokens[position + 1], count))

    def _keep_routing(self, pending: PendingStep, expert_ids: Any) -> None:
        firsts = batch.first_tokens(pending.bucket, self.limits.chunk)
        for index, (request, start, length, *_) in batch.placed(pending.plan, pending.bucket):
            if not request.finish_reason:
                known = len(request.routed_experts) - start  # Some are, after a preemption.
                request.routed_experts.extend(expert_ids[firsts[index] + known : firsts[index] + length].copy())

    def _drop_requests(self) -> None:
        for request in (*self.scheduler.running, *self.scheduler.waiting):
            request.finish_reason = request.finish_reason or "abort"
        self.scheduler, self._pending = Scheduler(self.limits), None
        self._results.clear()

    def _drop_everything(self) -> None:
        """Also the device's buffers: a step that fails takes the donated ones with it."""
        self._drop_requests()
        self._runner.release()
