"""The scheduler against a toy device, one step behind it as in the engine."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.engine.limits import Limits
from jax_moe.engine.request import Request
from jax_moe.engine.scheduler import Scheduler

STOP = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 23


def alone(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.max_length:
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens


class Device:
    """Keeps tokens in the pages, so a page that is shared or lost changes a result."""

    def __init__(self, limits):
        self.limits, self.slots, self.last = limits, {}, {}

    def run(self, plan):
        assert len(plan.tiles) <= self.limits.tiles
        inputs = [(row, [self.last[row.request.seat]]) for row in plan.decodes]
        inputs += [(row, row.request.tokens[row.start : row.start + row.length]) for row in plan.tiles]
        for row, tokens in inputs:
            assert 0 < len(tokens) == row.length <= self.limits.tile
            self.slots.update({self.slot(row, at): token for at, token in enumerate(tokens, row.start)})
        sampled = []
        for row in (row for row, _ in inputs if row.samples):
            token = next_token([self.slots[self.slot(row, at)] for at in range(row.start + row.length)])
            self.last[row.request.seat] = token
            sampled.append((row.request, token))
        return sampled

    def slot(self, row, position):
        page, offset = divmod(position, self.limits.page_size)
        return row.request.pages[page], offset


arrivals = st.tuples(st.integers(0, 30), st.integers(1, 23), st.integers(1, 24), st.none() | st.integers(0, 12))


@settings(max_examples=300)
@given(st.lists(arrivals, min_size=1, max_size=14), st.integers(1, 5), st.integers(6, 14), st.integers(1, 3))
def test_random_arrivals_and_aborts(arrivals, seats, pages, tiles):
    limits = Limits(seats=seats, pages=pages, page_size=4, tile=4, tiles=tiles, context=24)
    scheduler, device = Scheduler(limits), Device(limits)
    requests, aborts, in_flight = [], [], []
    for now in itertools.count():
        for time, length, new, patience in arrivals:
            if time == now:
                prompt = [len(requests) + 100] * length
                requests.append(Request.new(prompt, SamplingParams(max_tokens=new), 0, 24, frozenset([STOP])))
                scheduler.add(requests[-1])
                aborts += [] if patience is None else [(now + patience, requests[-1])]
        for time, request in aborts:
            if time == now:
                scheduler.finish(request, "abort")

        live = [request for request in requests if not request.finish_reason]
        plan = scheduler.schedule()
        assert [*scheduler.running, *scheduler.waiting] == live
        owned = [page for request in requests for page in request.pages]
        assert sorted(owned + scheduler.pages.free) == list(range(pages))
        assert sorted([request.seat for request in scheduler.running] + scheduler.free_seats) == list(range(seats))
        # The oldest is in every step, unless it waits for a token that is on its way to the host.
        assert not live or live[0].pending or any(row.request is live[0] for rows in plan for row in rows)

        landed, in_flight = in_flight, device.run(plan)
        for request, token in landed:
            if not request.finish_reason:
                scheduler.accept(request, token)
        if now > 30 and not live:
            break
        assert now < 1000

    assert len(scheduler.pages.free) == pages
    for request in requests:
        want = alone(request)
        assert request.tokens == (want[: len(request.tokens)] if request.finish_reason == "abort" else want)


@given(st.integers(1, 600), st.integers(1, 40), st.data())
def test_every_step_has_a_bucket_that_was_foreseen(seats, tiles, data):
    limits = Limits(seats=seats, pages=1, page_size=4, tile=4, tiles=tiles, context=4)
    prompts = data.draw(st.integers(0, tiles))
    decodes = data.draw(st.integers(0, seats - 1) if prompts else st.integers(1, seats))
    bucket = limits.bucket(decodes, prompts)
    assert bucket.decodes >= decodes and bucket.tiles >= prompts
    assert bucket in limits.buckets(seats, tiles)
