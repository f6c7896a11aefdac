"""The scheduler against a toy device, which is one step behind it as in the engine."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.engine.device import inputs
from jax_moe.engine.limits import COARSE_LADDER, REQUEST_LADDER, TOKEN_LADDER, Limits
from jax_moe.engine.messages import NewRequest
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.scheduler import Scheduler
from jax_moe.engine.workload import ANY_WORKLOAD
from tests.support.drafts import FicklePolicy

STOP = 0
CONTEXT = 24


def next_token(tokens, window):
    return hash((*tokens, *window)) % 23


def request_of(prompt, max_tokens=16, context=CONTEXT, stops=(STOP,)):
    return Request(NewRequest(0, prompt, SamplingParams(max_tokens=max_tokens), 0), context, frozenset(stops))


def alone(request, window):
    tokens = list(request.tokens.prompt)
    while len(tokens) < request.max_length:
        tokens.append(next_token(tokens, tokens[-window:] if window else []))
        if tokens[-1] == STOP:
            break
    return tokens


class Device:
    """Knows only the tables that it is sent, and keeps tokens in the pages, so sharing a wrong one shows.

    It accepts any number of a request's drafts, and alone knows how many.
    """

    def __init__(self, limits):
        self.limits = limits
        self.random = random.Random(0)
        self.writer = inputs.InputWriter(limits, returns_routing=False)
        shapes = inputs.shapes(limits)
        self.flat = np.zeros(sum(map(math.prod, shapes)), np.int32)
        tables = np.split(self.flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        self.inputs = inputs.Inputs(*map(np.reshape, tables, shapes))
        self.pool = {}
        self.lengths = {}
        self.next_tokens = {}

    def run(self, plan):
        """Returns the arguments of each `accept`."""
        assert plan.tokens <= self.limits.step_tokens
        assert sum(each.query_count for each in plan.scheduled if each.start is not None) <= self.limits.prompt_tokens
        indices, values = self.writer.changes(plan)
        assert len(set(indices)) == len(indices)
        self.flat[indices] = values
        rows = [inputs.Row(*row) for row in self.inputs.rows.T.tolist() if row[2]]

        # All prompts are written before anything is read.
        for row in rows:
            if row.first_position != inputs.ON_DEVICE:
                self.write(
                    row.slot, row.first_position, self.inputs.tokens[row.query_start :][: row.query_count].tolist()
                )

        results = []
        for row, scheduled in zip(rows, plan.scheduled, strict=True):
            if row.first_position == inputs.ON_DEVICE:
                results.append((scheduled.request, self.decode(row, plan), scheduled.max_tokens))
            elif row.samples:
                results.append((scheduled.request, [self.sample(row.slot)], 1))
        return results

    def decode(self, row, plan):
        sampled = []
        for _ in range(plan.steps):
            start = self.lengths[row.slot]
            self.write(row.slot, start, [-1] * row.query_count)  # Rejected drafts are written too.
            count = self.random.choice([row.query_count, self.random.randint(1, row.query_count)])
            for position in range(start, start + count):
                self.write(row.slot, position, [self.next_tokens[row.slot]])
                sampled.append(self.sample(row.slot))
        return sampled

    def write(self, slot, start, tokens):
        for table in self.tables():
            self.pool |= {self.address(table, slot, at): token for at, token in enumerate(tokens, start)}
        self.lengths[slot] = start + len(tokens)

    def sample(self, slot):
        positions = range(self.lengths[slot])
        full = [self.pool[self.address(self.inputs.full_pages, slot, at)] for at in positions]
        in_window = positions[-self.limits.window :] if self.limits.window else []
        self.next_tokens[slot] = next_token(
            full, [self.pool[self.address(self.inputs.window_pages, slot, at)] for at in in_window]
        )
        return self.next_tokens[slot]

    def tables(self):
        return [self.inputs.full_pages, self.inputs.window_pages][: 2 if self.limits.window else 1]

    def address(self, table, slot, position):
        page, offset = divmod(position, self.limits.page_size)
        return int(table[slot, page]), offset


class Arrival(NamedTuple):
    time: int
    length: int
    shared: int  # How much of its prompt all prompts have.
    max_tokens: int
    patience: int | None  # Steps until it is aborted.
    continues: int | None  # The request whose prompt and reply its prompt begins with.


maybe = st.none() | st.integers(0, 12)
arrivals = st.builds(Arrival, *(st.integers(1, most) for most in (30, 23, 23, 24)), maybe, maybe)
sizes = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 5),
        "page_size": st.sampled_from([2, 4, 8]),
        "window": st.sampled_from([None, 1, 3, 4, 5, 9]),
        "prompt_tokens": st.integers(1, 24),
        "caches_prefixes": st.sampled_from([True, True, False]),
        "multi_step": st.integers(1, 5),
        "multi_step_requests": st.integers(1, 3),
        "drafts": st.sampled_from([0, 0, 1, 3, 5]),
    }
)


@settings(max_examples=400)
@given(st.lists(arrivals, min_size=1, max_size=14), sizes, st.integers(0, 12))
def test_random_arrivals_and_aborts(arrivals, sizes, spare_pages):
    least = Limits(**sizes, pages=0, context=CONTEXT)
    limits = Limits(**sizes, pages=least.table_width + least.window_pages + spare_pages, context=CONTEXT)
    scheduler = Scheduler(limits, FicklePolicy(limits.drafts) if limits.drafts else None)
    pages = scheduler.allocator.pages
    device = Device(limits)
    requests = []
    aborts = []
    pending = []

    for now in itertools.count():
        for arrival in (each for each in arrivals if each.time == now):
            shared = range(50, 50 + arrival.shared)
            if requests and arrival.continues is not None:
                shared = alone(requests[arrival.continues % len(requests)], limits.window)
            prompt = [*shared, *[len(requests) + 100] * arrival.length][: arrival.length]
            requests.append(request_of(prompt, arrival.max_tokens))
            scheduler.add(requests[-1])
            if arrival.patience is not None:
                aborts.append((now + arrival.patience, requests[-1]))
        for time, request in aborts:
            if time == now:
                scheduler.finish(request, "abort")

        live = [request for request in requests if not request.finish_reason]
        plan = scheduler.schedule()
        assert [*scheduler.running, *scheduler.waiting] == live
        held = {page for request in requests for page in [*request.pages.full, *request.pages.window.values()]}
        assert len(held) + pages.free == limits.pages
        assert sorted([request.slot for request in scheduler.running] + scheduler.free_slots) == [*range(limits.slots)]
        # The oldest is in every step, unless it waits for a token that is on its way to the host.
        assert not live or live[0].pending or live[0] in [each.request for each in plan.scheduled]

        finished, pending = pending, device.run(plan)
        for request, token_ids, max_tokens in finished:
            if not request.finish_reason:
                scheduler.accept(request, token_ids, max_tokens)
        if now > 30 and not live:
            break
        assert now < 2000

    assert pages.free == limits.pages
    for request in requests:
        got, want = [*request.tokens.prompt, *request.tokens.reply], alone(request, limits.window)
        assert got == (want[: len(got)] if request.finish_reason == "abort" else want)


def caching(**sizes):
    return Scheduler(Limits(**{"page_size": 4, "window": 4, "context": 400, "caches_prefixes": True} | sizes))


def complete(scheduler, prompts, new_tokens):
    """Returns each request's cached tokens, and its prompt with its reply."""
    requests = [request_of(prompt, new_tokens, context=400, stops=()) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    while scheduler.running or scheduler.waiting:
        for scheduled in scheduler.schedule().scheduled:
            if scheduled.max_tokens:
                scheduler.accept(scheduled.request, [9], 1)
    return [each.unsent.cached_tokens for each in requests], [each.tokens.between(0, 400) for each in requests]


def test_a_step_runs_only_real_tokens_and_a_common_prefix_once():
    scheduler = caching(slots=2, pages=10, prompt_tokens=20)
    first, second = (request_of([7] * 12 + [last]) for last in (1, 2))
    scheduler.add(first)
    scheduler.add(second)
    assert [(each.start, each.query_count) for each in scheduler.schedule().scheduled] == [(0, 13), (12, 1)]
    assert first.pages.full[:3] == second.pages.full[:3] and first.pages.full[3] != second.pages.full[3]


def test_a_prompt_that_is_preempted_does_not_count_its_own_pages_as_cached():
    scheduler = caching(slots=2, pages=16, prompt_tokens=8)
    cached, _ = complete(scheduler, [[1] * 4, [2] * 40], new_tokens=16)
    assert scheduler.preemptions and cached == [0, 0]


def test_conversations_that_fill_most_of_the_cache_are_found_at_their_next_turn():
    scheduler = caching(slots=4, pages=500, prompt_tokens=64)
    _, texts = complete(scheduler, [[number] * 150 for number in range(10)], new_tokens=11)
    assert sum(map(len, texts)) > 0.8 * 500 * 4

    # Half go on after the reply, and half after the prompt, as when a reply's reasoning is dropped.
    cached, _ = complete(scheduler, [[*text[: 161 if index % 2 else 150], 1] for index, text in enumerate(texts)], 1)
    assert cached == [148, 160] * 5


def test_the_window_is_kept_where_prompts_have_been_seen_to_part():
    scheduler = caching(slots=1, pages=80, prompt_tokens=8)

    def after_the_system_prompt(number):
        (cached,), _ = complete(scheduler, [[1] * 100 + [number] * 60], 1)
        return cached

    assert after_the_system_prompt(2) == 0
    complete(scheduler, [[3] * 120], 1)  # It needs the room of the windows in the middle of that prompt.
    assert [after_the_system_prompt(number) for number in range(4, 9)] == [0, 100, 100, 100, 100]


@given(st.integers(1, 1100), st.integers(1, 20000), st.sampled_from([0, 3, 7]), st.booleans(), st.data())
def test_every_step_has_programs_that_were_foreseen(slots, prompt_tokens, drafts, on_gpu, data):
    ladders = {"token_ladder": TOKEN_LADDER, "request_ladder": REQUEST_LADDER}
    ladders = ladders if on_gpu else dict.fromkeys(ladders, COARSE_LADDER)
    limits = Limits(slots=slots, pages=1, page_size=4, prompt_tokens=prompt_tokens, context=4, drafts=drafts, **ladders)
    foreseen = ANY_WORKLOAD.buckets(limits)

    requests = data.draw(st.integers(1, slots))
    has_drafts = limits.allows_drafts(requests) and data.draw(st.booleans())
    tokens = data.draw(st.integers(requests, requests * (1 + drafts) if has_drafts else limits.step_tokens))
    bucket = limits.bucket(tokens, requests, has_drafts)
    assert bucket.tokens >= tokens and bucket.requests >= requests
    assert bucket.tokens in {each.tokens for each in foreseen}
    assert (bucket.requests, bucket.drafts) in {(each.requests, each.drafts) for each in foreseen}
