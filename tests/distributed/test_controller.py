"""The controller and two groups of two workers, as threads with stand-in devices, so that a test can hold one up."""

import random
import threading
import time
from collections import Counter

import pytest

from jax_moe import SamplingParams
from jax_moe.distributed.ranks import SingleRank
from jax_moe.engine.scheduling.lockstep import Lockstep
from jax_moe.frontend.link import Link
from jax_moe.frontend.multi_rank import AllRanks
from jax_moe.tools.bench.serving.stand_in import StandInEngine, gpu_limits
from tests.support.servers import eventually, following, front_end, started

LIMITS = gpu_limits(slots=16, context=100_000)
PATIENCE = 30


class Pair(SingleRank):
    size = 2

    def __init__(self, rank, barrier, board):
        self.rank, self.barrier, self.board = rank, barrier, board

    def all_numbers(self, *numbers):
        self.board[self.rank] = numbers
        self.barrier.wait(PATIENCE)
        both = list(self.board)
        self.barrier.wait(PATIENCE)
        return both


class LateLink(Link):
    """So that a group's ranks get their commands in different steps."""

    delays = random.Random(0)

    def receive(self, kind):
        message = super().receive(kind)
        time.sleep(self.delays.choice((0, 0, 0.003)))
        return message


class Holdable(StandInEngine):
    def __init__(self, model, group):
        super().__init__(model, LIMITS, step_seconds=0.0005)
        self.group, self.lockstep = group, Lockstep(group, self.limits)
        self.info = self.info._replace(group_size=group.size)
        self.is_free = threading.Event()
        self.is_free.set()

    def step(self):
        assert self.is_free.wait(PATIENCE)
        return super().step()


def four_ranks(model):
    meetings = [(threading.Barrier(2), [None, None]) for _ in range(2)]
    return [Holdable(model, Pair(rank % 2, *meetings[rank // 2])) for rank in range(4)]


def test_groups_sleep_and_wake_together_however_late_their_commands_are(narrow_model):
    chance, wanted, got = random.Random(0), {}, Counter()

    def drive(controller):
        for _ in range(200):
            length = chance.randint(1, 4)
            request_id = controller.add([1, 2], SamplingParams(max_tokens=length))
            wanted[request_id] = length
            if chance.random() < 0.2:
                controller.abort(request_id)
                del wanted[request_id]
            for _ in range(chance.randint(1, 4)):
                got.update({update.request_id: len(update.token_ids) for update in controller.step()})
        while not controller.idle:
            got.update({update.request_id: len(update.token_ids) for update in controller.step()})

    engines = four_ranks(narrow_model)
    with following(engines, LateLink) as connections:
        controller = AllRanks(engines[0], connections)
        started(lambda: drive(controller)).result(2 * PATIENCE)
        started(controller.shutdown).result(PATIENCE)
    assert got == wanted
    assert controller.status[:3] == (0, 0, 0)


@pytest.mark.parametrize("held", [0, 1])
def test_a_group_that_stalls_holds_up_no_other(narrow_model, held):
    body = {"prompt": [1, 2], "max_tokens": 50, "return_token_ids": True}
    engines = four_ranks(narrow_model)
    with (
        following(engines, LateLink) as connections,
        front_end(engines[0].info, connections, stall_seconds=0.5) as server,
    ):
        engines[held].is_free.clear()
        stalled = started(lambda: server.send("/v1/completions", body))
        eventually(lambda: server.send("/health")[0] == 503)
        assert server.send("/health")[1]["error"]["message"].endswith("in one step for over 0.5 s: 0, 1")

        for _ in range(3):
            assert len(server.send("/v1/completions", body)[1]["choices"][0]["token_ids"]) == 50
        eventually(lambda: server.metrics()["rank_step_tokens_total:2"] == 3 * (2 + 49))
        metrics = server.metrics()
        assert metrics["rank_step_tokens_total:3"] == 0 < metrics["rank_padding_tokens_total:3"]
        assert [metrics[f"generation_tokens_total@{rank}"] for rank in range(4)] == [0, 0, 150, 0]
        assert not stalled.done()

        engines[held].is_free.set()
        assert stalled.result(PATIENCE)[1]["usage"]["completion_tokens"] == 50
        eventually(lambda: server.send("/health")[0] == 200)
