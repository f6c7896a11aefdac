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
        self.limits, self.tokens, self.rings, self.last = limits, {}, {}, {}

    def run(self, plan):
        assert len(plan.chunks) <= self.limits.chunks
        inputs = [(row, [self.last[row.request.slot]]) for row in plan.decodes]
        inputs += [(row, row.request.tokens[row.start : row.start + row.length]) for row in plan.chunks]
        self.rings |= {row.request.slot: self.rings[row.restore] for row in plan.chunks if row.restore is not None}
        saves = [row.save for row in plan.chunks if row.save is not None]
        assert len(set(saves)) == len(saves)
        for row, tokens in inputs:
            slot = row.request.slot
            self.rings[slot] = self.rings[row.save] = [*(self.rings[slot] if row.start else []), *tokens][-WINDOW:]
            assert 0 < len(tokens) == row.length <= self.limits.chunk
            self.tokens.update({self.address(row, at): token for at, token in enumerate(tokens, row.start)})
        sampled = []
        for row in (row for row, _ in inputs if row.samples):
            past = [self.tokens[self.address(row, at)] for at in range(row.start + row.length)]
            token = next_token(past, self.rings[row.request.slot])
            self.last[row.request.slot] = token
            sampled.append((row.request, token))
        return sampled

    def address(self, row, position):
        page, offset = divmod(position, self.limits.page_size)
        return row.request.pages[page], offset


# When; the prompt's length, and how much of it all prompts share; new tokens; steps until it is aborted.
arrivals = st.tuples(*(st.integers(1, most) for most in (30, 23, 23, 24)), st.none() | st.integers(0, 12))
sizes = {"slots": st.integers(1, 5), "pages": st.integers(6, 14), "chunks": st.integers(1, 3)}
engines = st.fixed_dictionaries(
    sizes | {"snapshots": st.integers(0, 5), "chunk": st.sampled_from([4, 8]), "burst": st.integers(1, 5)}
)


@settings(max_examples=300)
@given(st.lists(arrivals, min_size=1, max_size=14), engines)
def test_random_arrivals_and_aborts(arrivals, sizes):
    limits, slots, pages = (
        Limits(**sizes, page_size=4, context=24, caches_prefixes=sizes["snapshots"] > 0),
        sizes["slots"],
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
        assert sorted([request.slot for request in scheduler.running] + scheduler.free_slots) == list(range(slots))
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
    scheduler = Scheduler(Limits(slots=2, pages=5, page_size=4, chunk=4, chunks=4, context=16, caches_prefixes=True))
    first, second = (Request.new([7] * 12 + [last], SamplingParams(), 0, 16, frozenset()) for last in (1, 2))
    for request in (first, second):
        scheduler.add(request)
        plan = scheduler.schedule()
    assert [(row.start, row.length) for row in plan.chunks] == [(12, 1)]
    assert first.pages[:3] == second.pages[:3] and first.pages[3] != second.pages[3]


@given(st.integers(1, 600), st.integers(1, 40), st.data())
def test_every_step_has_a_bucket_that_was_foreseen(slots, chunks, data):
    limits = Limits(slots=slots, pages=1, page_size=4, chunk=4, chunks=chunks, context=4)
    prompts = data.draw(st.integers(0, chunks))
    decodes = data.draw(st.integers(0, slots - 1) if prompts else st.integers(1, slots))
    bucket = limits.bucket(decodes, prompts)
    assert bucket.decodes >= decodes and bucket.chunks >= prompts
    assert bucket in limits.buckets(slots, chunks)
