"""The server under load, with clients that stall or hang up, and with an engine that fails."""

import asyncio
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import aiohttp
import numpy as np
import openai
import pytest
from flax import nnx

from bridge.kernels.select import reference
from jax_moe import LLM
from jax_moe.engine.messages import Update
from jax_moe.frontend.link import Link
from jax_moe.frontend.rank_messages import Commands, RankStatus, Report
from tests.support.checkpoints import SMALL, greedy_of, tokens
from tests.support.requests import GOOD, IDS, PROMPT, TEXT
from tests.support.servers import eventually, front_end, running, started


def test_a_thousand_requests_of_which_a_third_hang_up(server, narrow):
    prompts = [tokens(length, seed=length).tolist() for length in (3, 9, 17, 9)]
    want = [greedy_of(narrow.oracle, prompt, 3) for prompt in prompts]

    async def request(session, number):
        body = {"prompt": prompts[number % 4], "temperature": 0, "max_tokens": 3 if number % 3 else 40} | IDS
        if number % 3:
            async with session.post(TEXT, json=body) as response:
                return (await response.json())["choices"][0]["token_ids"] == want[number % 4]
        if number % 2:  # While it waits.
            await asyncio.wait([task := asyncio.ensure_future(session.post(TEXT, json=body))], timeout=0.05)
            return task.cancel() or True
        async with session.post(TEXT, json=body | {"stream": True}) as response:  # While it runs.
            await response.content.readline()
            return response.close() or True

    async def crowd():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            slots = asyncio.Semaphore(200)

            async def limited(number):
                async with slots:
                    return await request(session, number)

            return await asyncio.gather(*map(limited, range(1000)))

    assert all(asyncio.run(crowd()))
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    eventually(lambda: not any(server.metrics()[name] for name in gauges))
    assert server.metrics()["request_success_total:abort"] > 167
    assert server.metrics()["http_responses_total:499"] > 100


def test_a_full_queue_and_a_stuck_engine(llm, monkeypatch):
    go, step = threading.Event(), llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda: go.wait() and step())
    with running(llm._engine, max_queued_requests=2, stall_seconds=0.2) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(server.send, TEXT, GOOD[TEXT] | {"n": 6})
        try:
            eventually(lambda: server.send("/health")[0] == 503)
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model="m", prompt="a")
        finally:
            go.set()
        assert held.result()[0] == server.send(TEXT, GOOD[TEXT])[0] == 200
        eventually(lambda: server.send("/health")[0] == 200)


WORDY = {"prompt": "Hi", "n": 16, "max_tokens": 60, "logprobs": 20, "ignore_eos": True}


def test_finished_completions_free_their_places_though_nobody_reads_them(llm):
    with (
        running(llm._engine, max_queued_requests=12) as server,
        server.unread(TEXT, WORDY | {"stream": True}) as stalled,
    ):
        assert b"200" in stalled.readline()
        eventually(lambda: server.send(TEXT, GOOD[TEXT] | {"n": 16})[0] == 200)
        assert server.metrics()["generation_tokens_total"] < 16 * 60  # It is stalled still.


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped_and_holds_up_no_shutdown(llm, stream):
    with ExitStack() as connections:
        with running(llm._engine, client_timeout_seconds=0.2) as server:
            stalled = connections.enter_context(server.unread(TEXT, WORDY | {"stream": stream}))
            assert b"200" in stalled.readline()

        with suppress(ConnectionResetError):
            assert not re.search(rb"\[DONE]|total_tokens", stalled.read())


def test_a_body_that_stops_arriving_is_refused(llm):
    with running(llm._engine, client_timeout_seconds=0.2) as server, server.half_sent(TEXT) as upload:
        assert b"408" in upload.readline()


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_one_request_fails_no_other(server, llm, narrow, monkeypatch, stream):
    step = llm._engine.step

    def failing_one():
        updates = step()
        for update in updates:
            request = llm._engine._requests.get(update.request_id)
            if request and request.tokens.between(0, 2) == [7, 7] and len(request.tokens) > 4:
                llm._engine.abort(update.request_id)
                update.error = "the logits are not finite"
        return updates

    monkeypatch.setattr(llm._engine, "step", failing_one)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(server.send, TEXT, {"prompt": PROMPT, "temperature": 0, "max_tokens": 20} | IDS)
        status, body = server.send(TEXT, {"prompt": [[7, 7], [8]], "max_tokens": 30, "stream": stream} | IDS)

    assert status == (200 if stream else 500)
    assert "the logits are not finite" in str(body)
    assert other.result()[1]["choices"][0]["token_ids"] == greedy_of(narrow.oracle, PROMPT, 20)
    assert server.metrics()["request_success_total:error"] == 1
    assert server.send("/health")[0] == 200


def test_logits_that_are_not_finite_are_an_error_on_every_route(narrow_model):
    broken = nnx.clone(narrow_model)
    broken.head.weight[...] = broken.head.weight[...].at[3, 3].set(np.nan)

    with running(LLM(broken, **SMALL)._engine) as server:
        for path, body in GOOD.items():
            status, whole = server.send(path, body)
            assert status == 500 and "the logits are not finite" in whole["error"]["message"]

            last_event = json.loads(re.findall("^data: (.*)", server.send(path, body | {"stream": True})[1], re.M)[-1])
            assert "the logits are not finite" in last_event.get("response", last_event)["error"]["message"]
        assert last_event["type"] == "response.failed"
        assert server.send("/health")[0] == 200


def test_a_failing_step_is_told_to_its_requests_and_by_health(server, monkeypatch):
    def failing(*args):
        raise MemoryError("torch ran out")

    with monkeypatch.context() as patch:
        patch.setattr(reference(), "run", failing)
        with pytest.raises(openai.InternalServerError, match="torch ran out"):
            server.client.completions.create(model="m", prompt="a")
        with pytest.raises(openai.APIError, match="torch ran out"):
            list(server.client.completions.create(model="m", prompt="a", stream=True))
        assert server.send("/health")[0] == 503
    eventually(lambda: server.send(TEXT, GOOD[TEXT])[0] == 200)
    assert server.send("/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_requests_fail_once_their_engine_is_lost(llm, stream):
    near, far = socket.socketpair()
    rank = Link(far, "the front end")
    rank.send(Report(RankStatus(llm._engine.status), [], idle_after=0))

    lost = "the engine of rank 0 has stopped"
    with pytest.raises(ConnectionError, match=lost), front_end(llm._engine.info, [near]) as server:
        answer = started(lambda: server.send(TEXT, GOOD[TEXT] | {"stream": stream}))
        assert rank.receive(Commands).added
        rank.close()
        answers = [answer.result(60), server.send(TEXT, GOOD[TEXT]), server.send("/health")]

    assert [status for status, _ in answers] == [200 if stream else 500, 503, 503]
    assert all(lost in str(body) for _, body in answers)


def test_a_value_that_no_message_can_carry_is_refused(server):
    schema = json.dumps({"const": "\ud800"})  # As text, it hides its lone surrogate from the body's parser.
    status, body = server.send(TEXT, GOOD[TEXT] | {"structured_outputs": {"json": schema}})
    assert status == 400 and "a sampling option" in body["error"]["message"]
    assert server.send(TEXT, GOOD[TEXT] | {"seed": 2**64 - 1, "n": 2})[0] == 200


def test_a_rank_goes_on_while_nobody_reads_its_reports():
    near, far = (Link(end, "the other") for end in socket.socketpair())
    reports = [Report(RankStatus(), [Update(0, [number] * 500_000)], None) for number in range(3)]
    for report in reports:
        far.send(report, waits=False)

    flushed = started(lambda: far.flush(waits=True))
    assert [near.receive(Report) for _ in reports] == reports
    flushed.result(60)
    near.close()
    far.close()
