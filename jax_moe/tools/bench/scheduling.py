"""What several ranks' schedulers make of seeded traffic: how much they pad, and how often they find a prefix.

These are counts, from the real schedulers in one process. No model runs.
"""

import dataclasses
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from jax_moe.engine import lockstep
from jax_moe.engine.balancer import Balancer
from jax_moe.engine.limits import Limits
from jax_moe.engine.lockstep import Demand
from jax_moe.engine.messages import NewRequest
from jax_moe.engine.request import Request
from jax_moe.engine.scheduler import Pace, Plan, Scheduler
from jax_moe.sampling_params import SamplingParams
from jax_moe.tools.bench import stand_in
from jax_moe.tools.bench.rows import Row

_GROUP_SIZE = 8
_SLOTS = 512
_LONGEST_REPLY = 500
_STEPS = 1500

# To turn counts into an estimate of time. They are from the profile of 20b on an H200.
_STEP_US = 4900  # Of 32 decodes, which is mostly the reading of weights.
_ROW_US = 4.5  # For each token of a bucket, padding or not: the router, the dense products and attention.
_EXPERTS_US = 8.4  # For each real token. A group's ranks share that work, whoever's token it is.

_SYSTEM_PROMPT = 512
_MESSAGE_TOKENS = (50, 400)  # Of a user, and of a reply.
_PAUSE_STEPS = (0, 300)  # Before each turn.
_TURNS = 6
_CONVERSATIONS = 128
_CONVERSATION_RANKS = 4


class PaddingRow(TypedDict):
    case: str
    clients: int
    longest_prompt: int
    paced: bool
    padding_share: float  # Of all tokens in the ranks' buckets.
    tokens_per_step: int  # Real ones, on the mean rank.
    estimated_tok_per_s: int  # New ones, in the whole group.
    estimated_first_token_ms: int  # The median.
    estimated_p99_step_ms: float


class PrefixRow(TypedDict):
    case: str
    ranks: int
    by_prefix: bool
    hit_rate: float  # Of prompt tokens.
    of_one_rank: float
    busiest_share: float  # Of the requests.


class Traffic(NamedTuple):
    """Each client sends its next request when the last has ended."""

    clients: int
    longest_prompt: int


_TRAFFICS = (Traffic(32, 4000), Traffic(256, 4000), Traffic(1024, 4000), Traffic(256, 32_000))


class _Job:
    """Ranks that take their steps together."""

    def __init__(self, ranks: int, limits: Limits, by_prefix: bool = True) -> None:
        self.schedulers = [Scheduler(limits) for _ in range(ranks)]
        self.placed = [0] * ranks
        self.random = random.Random(0)
        self._limits = limits
        self._balancer = Balancer(dataclasses.replace(limits, caches_prefixes=by_prefix), [limits.pages] * ranks, ranks)
        self._requests: dict[int, Request] = {}
        self._ids = itertools.count()
        self._new_tokens = itertools.count()
        self._launched = [Plan()] * ranks

    def tokens(self, count: int) -> list[int]:
        """None has come before."""
        return list(itertools.islice(self._new_tokens, count))

    def add(self, prompt: Sequence[int], new_tokens: int) -> Request:
        new = NewRequest(next(self._ids), prompt, SamplingParams(max_tokens=new_tokens), seed=0)
        request = self._requests[new.request_id] = Request(new, self._limits.context, frozenset())
        rank = self._balancer.place(request.id, prompt)
        self.schedulers[rank].add(request)
        self.placed[rank] += 1
        return request

    def launch(self, plans: list[Plan]) -> list[Request]:
        """Returns the requests that got tokens from the launch before."""
        advanced = []
        for plan, scheduler in zip(self._launched, self.schedulers, strict=True):
            for update in stand_in.results_of(plan, scheduler, self.random):
                advanced.append(self._requests[update.request_id])
                self._balancer.extend(update.request_id, update.token_ids)
                if update.is_last:
                    self._balancer.finish(update.request_id)
                    del self._requests[update.request_id]
        self._launched = plans
        return advanced


def padding(traffic: Traffic, paced: bool, steps: int = _STEPS) -> PaddingRow:
    """Without a pace, each rank takes as many chunks as a step allows. The first third of the steps is not counted."""
    limits = stand_in.gpu_limits(_SLOTS, traffic.longest_prompt + _LONGEST_REPLY)
    job = _Job(_GROUP_SIZE, limits)
    pace = Pace(1, limits.chunks)
    now_us = 0.0
    asked_at: dict[int, float] = {}

    def ask() -> None:
        length = max(1, round(traffic.longest_prompt * job.random.random() ** 2))
        asked_at[job.add(job.tokens(length), job.random.randint(1, _LONGEST_REPLY)).id] = now_us

    for _ in range(traffic.clients):
        ask()

    counts = []
    first_token_us = []
    for step in range(steps):
        plans = [scheduler.schedule(pace) for scheduler in job.schedulers]
        demands = [Demand.of(*each, is_busy=True) for each in zip(job.schedulers, plans, strict=True)]
        bucket = lockstep.bucket_for(demands, limits, pace.steps)
        if paced:
            pace = lockstep.next_pace(demands, limits)

        real = sum(demand.tokens for demand in demands) / len(demands)
        rows = lockstep.tokens_in(bucket, limits) if bucket else 0
        step_us = _STEP_US + rows * _ROW_US + real * _EXPERTS_US

        advanced = job.launch(plans)
        waits = [now_us - asked_at.pop(request.id) for request in advanced if request.id in asked_at]
        for request in advanced:
            if request.finish_reason:
                ask()

        now_us += step_us
        if step >= steps // 3:
            counts.append((real, rows, len(advanced), step_us))
            first_token_us += waits

    real, rows, new_tokens, step_us = np.mean(counts, axis=0).tolist()
    return PaddingRow(
        case="padding",
        clients=traffic.clients,
        longest_prompt=traffic.longest_prompt,
        paced=paced,
        padding_share=round(1 - real / rows, 2),
        tokens_per_step=round(real),
        estimated_tok_per_s=round(1e6 * new_tokens / step_us),
        estimated_first_token_ms=round(np.median(first_token_us) / 1e3),
        estimated_p99_step_ms=round(float(np.percentile([each[-1] for each in counts], 99)) / 1e3, 1),
    )


def prefix_hits(ranks: int, by_prefix: bool, conversations: int = _CONVERSATIONS) -> tuple[float, float]:
    """The hit rate and the busiest rank's share. Each turn sends the whole conversation, and all share its start."""
    job = _Job(
        ranks, stand_in.gpu_limits(_SLOTS // ranks, _SYSTEM_PROMPT + 2 * _TURNS * max(_MESSAGE_TOKENS)), by_prefix
    )
    system_prompt = job.tokens(_SYSTEM_PROMPT)

    due: dict[int, list[tuple[list[int], int]]] = defaultdict(list)  # By step: each history, and its number of turns.
    for _ in range(conversations):
        due[job.random.randint(*_PAUSE_STEPS)].append((system_prompt, 0))

    turns: dict[Request, int] = {}
    finished: list[Request] = []
    step = 0
    while len(finished) < conversations * _TURNS:
        for history, turn in due.pop(step, []):
            prompt = history + job.tokens(job.random.randint(*_MESSAGE_TOKENS))
            turns[job.add(prompt, job.random.randint(*_MESSAGE_TOKENS))] = turn + 1

        step += 1
        for request in job.launch([scheduler.schedule() for scheduler in job.schedulers]):
            if request.finish_reason:
                finished.append(request)
                if turns[request] < _TURNS:
                    due[step + job.random.randint(*_PAUSE_STEPS)].append((request.tokens, turns[request]))

    hit_rate = sum(each.cached_tokens for each in finished) / sum(each.prompt_length for each in finished)
    return hit_rate, max(job.placed) / len(finished)


def rows() -> Iterator[Row]:
    for traffic, paced in itertools.product(_TRAFFICS, (False, True)):
        yield padding(traffic, paced)

    alone = None
    for ranks, by_prefix in ((1, True), (_CONVERSATION_RANKS, False), (_CONVERSATION_RANKS, True)):
        hit_rate, busiest_share = prefix_hits(ranks, by_prefix)
        alone = alone or hit_rate
        yield PrefixRow(
            case="conversations",
            ranks=ranks,
            by_prefix=by_prefix,
            hit_rate=round(hit_rate, 3),
            of_one_rank=round(hit_rate / alone, 2),
            busiest_share=round(busiest_share, 2),
        )
