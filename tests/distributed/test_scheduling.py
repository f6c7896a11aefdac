"""Which rank gets a request, and at what pace a group's ranks take their steps. No device is needed."""

import dataclasses

import pytest

from jax_moe import SamplingParams
from jax_moe.engine.messages import NewRequest
from jax_moe.engine.scheduling.lockstep import Load, next_budget
from jax_moe.frontend.balancer import Balancer
from jax_moe.tools.bench.serving.stand_in import gpu_limits

LIMITS = dataclasses.replace(gpu_limits(slots=64, context=1024), multi_step=4)
IDLE = Load(is_busy=0, tokens=0, decodes=0, decode_steps=0, backlog=0)
ALONE = IDLE._replace(is_busy=1, decodes=1, tokens=1, decode_steps=4)
PREFIX = list(range(300))


def balancer_of(ranks=4, group_size=4, pages=100, **changes):
    return Balancer(dataclasses.replace(LIMITS, **changes), [pages] * ranks, group_size)


def place(balancer, request_id, prompt, cache_salt=None):
    return balancer.place(NewRequest(request_id, prompt, SamplingParams(), 0, cache_salt=cache_salt))


def test_a_prefix_with_another_salt_draws_no_request():
    balancer = balancer_of()
    assert [place(balancer, number, PREFIX, salt) for number, salt in enumerate("abab")] == [0, 1, 0, 1]


def test_new_prompts_go_to_the_least_busy_rank_of_the_least_busy_group():
    balancer = balancer_of(group_size=2)
    assert [place(balancer, number, [number] * 300) for number in range(5)] == [0, 2, 1, 3, 0]
    balancer.finish(3)
    assert place(balancer, 5, [5]) == 3


@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({}, [0, 0, 0, 0, 0, 1, 1]),
        ({"slots": 1}, [0, 1, 2, 3, 0, 1, 2]),
        ({"caches_prefixes": False}, [0, 1, 2, 3, 0, 1, 2]),
    ],
)
def test_a_prefix_draws_requests_until_its_rank_is_much_busier(changes, ranks):
    balancer = balancer_of(**changes)
    assert [place(balancer, number, [*PREFIX, number]) for number in range(7)] == ranks


def test_the_next_turn_finds_the_reply_to_a_short_prompt():
    balancer = balancer_of()
    place(balancer, 0, [7])
    assert place(balancer, 1, PREFIX[:9]) == 1
    balancer.extend(1, PREFIX[9:])
    balancer.finish(1)
    assert [place(balancer, number, [*PREFIX, 1]) for number in (2, 3)] == [1, 1]


def test_a_prefix_is_forgotten_once_the_cache_cannot_hold_it():
    balancer = balancer_of(ranks=2, group_size=2, pages=2)
    place(balancer, 0, PREFIX)
    balancer.finish(0)
    assert place(balancer, 1, [9] * 300) == 0
    assert place(balancer, 2, PREFIX) == 1


@pytest.mark.parametrize(
    ("loads", "budget"),
    [
        ([ALONE, IDLE], (4, 512)),
        ([ALONE, ALONE._replace(decode_steps=1)], (1, 512)),
        ([IDLE._replace(decode_steps=1, backlog=32_000), *[ALONE] * 7], (1, 768)),  # One long prompt, and a decode.
        ([IDLE._replace(decode_steps=1, backlog=32_000), *[IDLE] * 7], (1, 4096)),  # It holds up nobody.
        ([ALONE._replace(decode_steps=1, backlog=2000)] * 8, (1, 2048)),
    ],
)
def test_the_budget(loads, budget):
    assert next_budget(loads, LIMITS) == budget
