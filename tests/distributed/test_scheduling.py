"""Which rank gets a request, and at what pace a group's ranks take their steps. No device is needed."""

import dataclasses

import numpy as np
import pytest

from jax_moe.engine.balancer import Balancer
from jax_moe.engine.expert_load import pairs_by_rank
from jax_moe.engine.lockstep import Demand, next_pace
from jax_moe.tools.bench import scheduling
from jax_moe.tools.bench.stand_in import gpu_limits

LIMITS = dataclasses.replace(gpu_limits(slots=64, context=1024), multi_step=4)
IDLE = Demand(is_busy=0, decodes=0, chunks=0, tokens=0, next_steps=0, backlog=0)
ALONE = IDLE._replace(is_busy=1, decodes=1, tokens=1, next_steps=4)
PREFIX = list(range(300))


def balancer_of(ranks=4, group_size=4, pages=100, **changes):
    return Balancer(dataclasses.replace(LIMITS, **changes), [pages] * ranks, group_size)


def test_new_prompts_go_to_the_least_busy_rank_of_the_least_busy_group():
    balancer = balancer_of(group_size=2)
    assert [balancer.place(number, [number] * 300) for number in range(5)] == [0, 2, 1, 3, 0]
    balancer.finish(3)
    assert balancer.place(5, [5]) == 3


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
    assert [balancer.place(number, [*PREFIX, number]) for number in range(7)] == ranks


def test_the_next_turn_finds_the_reply_to_a_short_prompt():
    balancer = balancer_of()
    balancer.place(0, [7])
    assert balancer.place(1, PREFIX[:9]) == 1
    balancer.extend(1, PREFIX[9:])
    balancer.finish(1)
    assert [balancer.place(number, [*PREFIX, 1]) for number in (2, 3)] == [1, 1]


def test_a_prefix_is_forgotten_once_the_cache_cannot_hold_it():
    balancer = balancer_of(ranks=2, group_size=2, pages=2)
    balancer.place(0, PREFIX)
    balancer.finish(0)
    assert balancer.place(1, [9] * 300) == 0
    assert balancer.place(2, PREFIX) == 1


def test_four_ranks_find_a_conversation_nearly_as_often_as_one():
    alone, _ = scheduling.prefix_hits(1, by_prefix=True, conversations=24)
    by_prefix, busiest_share = scheduling.prefix_hits(4, by_prefix=True, conversations=24)
    by_load, _ = scheduling.prefix_hits(4, by_prefix=False, conversations=24)
    assert by_load < 0.9 * alone <= by_prefix and busiest_share < 0.5


@pytest.mark.parametrize(
    ("demands", "steps", "chunks"),
    [
        ([ALONE, IDLE], 4, 4),
        ([ALONE, ALONE._replace(next_steps=1)], 1, 4),
        ([IDLE._replace(next_steps=1, backlog=250), *[ALONE] * 7], 1, 4),  # One long prompt.
        ([IDLE._replace(next_steps=1, backlog=250), *[IDLE] * 7], 1, 32),  # It holds up nobody.
        ([ALONE._replace(next_steps=1, backlog=20)] * 8, 1, 16),
    ],
)
def test_the_pace(demands, steps, chunks):
    assert next_pace(demands, LIMITS)[:2] == (steps, chunks)


def test_the_pace_cuts_the_padding_of_mixed_traffic():
    traffic = scheduling.Traffic(clients=256, longest_prompt=4000)
    free, paced = (scheduling.padding(traffic, paced, steps=450) for paced in (False, True))
    assert paced["padding_share"] < free["padding_share"] - 0.1
    assert paced["estimated_tok_per_s"] > free["estimated_tok_per_s"]


def test_pairs_are_counted_at_the_rank_that_holds_their_expert():
    expert_ids = np.array([[[0, 3], [4, 7]], [[1, 5], [6, 5]], [[-1, -1], [-1, -1]]])
    assert pairs_by_rank(expert_ids, experts=8, ranks=2).tolist() == [[3, 1], [0, 4]]
