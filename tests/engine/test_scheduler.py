"""The scheduler against a toy device, one step behind it as in the engine."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.engine.limits import Limits
from jax_moe.engine.request import Request
from jax_moe.engine.scheduler import Plan, Scheduler

STOP = 0
WINDOW = 3


def next_token(tokens, window):
    return hash((*tokens, *window)) % 23


def alone(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.max_length:
        tokens.append(next_token(tokens, tokens[-WINDOW:]))
        if tokens[-1] == STOP:
            break
    return tokens


class Device:
    """Keeps tokens in the pages and rings, so one that is wrongly shared, or lost, changes a result."""

    def __init__(self, limits):
        self.limits, self.slots, self.rings, self.last = limits, {}, {}, {}

    def run(self, plan):
        assert len(plan.tiles) <= self.limits.tiles
        inputs = [(row, [self.last[row.request.seat]]) for row in plan.decodes]
        inputs += [(row, row.request.tokens[row.start : row.start + row.length]) for row in plan.tiles]
        self.rings |= {row.request.seat: self.rings[row.restore] for row in plan.tiles if row.restore is not None}
        saves = [row.save for row in plan.tiles if row.save is not None]
        assert len(set(saves)) == len(saves)
        for row, tokens in inputs:
            seat = row.request.seat
            self.rings[seat] = self.rings[row.save] = [*(self.rings[seat] if row.start else []), *tokens][-WINDOW:]
            assert 0 < len(tokens) == row.length <= self.limits.tile
            self.slots.update({self.slot(row, at): token for at, token in enumerate(tokens, row.start)})
        sampled = []
        for row in (row for row, _ in inputs if row.samples):
            past = [self.slots[self.slot(row, at)] for at in range(row.start + row.length)]
            token = next_token(past, self.rings[row.request.seat])
            self.last[row.request.seat] = token
            sampled.append((row.request, token))
        return sampled

    def slot(self, row, position):
        page, offset = divmod(position, self.limits.page_size)
        return row.request.pages[page], offset


# When; the prompt's length, and how much of it all prompts share; new tokens; steps until it is aborted.
arrivals = st.tuples(*(st.integers(1, most) for most in (30, 23, 23, 24)), st.none() | st.integers(0, 12))
sizes = {"seats": st.integers(1, 5), "pages": st.integers(6, 14), "tiles": st.integers(1, 3)}
engines = st.fixed_dictionaries(
    sizes | {"snapshots": st.integers(0, 5), "tile": st.sampled_from([4, 8]), "burst": st.integers(1, 5)}
)


@settings(max_examples=300)
@given(st.lists(arrivals, min_size=1, max_size=14), engines)
def test_random_arrivals_and_aborts(arrivals, sizes):
    limits, seats, pages = (
        Limits(**sizes, page_size=4, context=24, caches_prefixes=sizes["snapshots"] > 0),
        sizes["seats"],
        sizes["pages"],
    )
    scheduler, device = Scheduler(limits), Device(limits)
    requests, aborts, in_flight = [], [], []
    for now in itertools.count():
        for time, length, shared, new, patience in arrivals:
            if time == now:
                prompt = [*range(50, 50 + shared), *[len(requests) + 100] * length][:length]
                requests.append(Request.new(prompt, SamplingParams(max_tokens=new), 0, 24, frozenset([STOP])))
                scheduler.add(requests[-1])
                aborts += [] if patience is None else [(now + patience, requests[-1])]
        for time, request in aborts:
            if time == now:
                scheduler.finish(request, "abort")

        live = [request for request in requests if not request.finish_reason]
        plan = scheduler.schedule()
        assert [*scheduler.running, *scheduler.waiting] == live
        assert len({page for request in requests for page in request.pages}) + scheduler.pages.free == pages
        assert sorted([request.seat for request in scheduler.running] + scheduler.free_seats) == list(range(seats))
        # The oldest is in every step, unless it waits for a token that is on its way to the host.
        assert not live or live[0].pending or any(row.request is live[0] for rows in plan for row in rows)

        landed, in_flight = in_flight, device.run(plan)
        for step in range(1, limits.burst if scheduler.extend(plan) else 0):
            in_flight += device.run(Plan([row._replace(start=row.start + step) for row in plan.decodes], []))
        for request, token in landed:
            if not request.finish_reason:
                scheduler.accept(request, token)
        if now > 30 and not live:
            break
        assert now < 1000

    assert scheduler.pages.free == pages
    for request in requests:
        want = alone(request)
        assert request.tokens == (want[: len(request.tokens)] if request.finish_reason == "abort" else want)


def test_requests_share_the_pages_of_a_common_prefix():
    scheduler = Scheduler(Limits(seats=2, pages=5, page_size=4, tile=4, tiles=4, context=16, caches_prefixes=True))
    first, second = (Request.new([7] * 12 + [last], SamplingParams(), 0, 16, frozenset()) for last in (1, 2))
    for request in (first, second):
        scheduler.add(request)
        plan = scheduler.schedule()
    assert [(row.start, row.length) for row in plan.tiles] == [(12, 1)]
    assert first.pages[:3] == second.pages[:3] and first.pages[3] != second.pages[3]


@given(st.integers(1, 600), st.integers(1, 40), st.data())
def test_every_step_has_a_bucket_that_was_foreseen(seats, tiles, data):
    limits = Limits(seats=seats, pages=1, page_size=4, tile=4, tiles=tiles, context=4)
    prompts = data.draw(st.integers(0, tiles))
    decodes = data.draw(st.integers(0, seats - 1) if prompts else st.integers(1, seats))
    bucket = limits.bucket(decodes, prompts)
    assert bucket.decodes >= decodes and bucket.tiles >= prompts
    assert bucket in limits.buckets(seats, tiles)
