"""What one client can learn of another, or take from it."""

import json

import openai
import pytest

from jax_moe.server.errors import ApiError
from jax_moe.server.memory import MemoryBudget
from tests.support.checkpoints import tokens
from tests.support.requests import CHAT, GOOD, RESPONSES, TEXT
from tests.support.servers import eventually, running

SHORT = {"model": "m", "input": "Hi", "max_output_tokens": 2}
WORDY = {"prompt": "Hi", "n": 16, "max_tokens": 60, "logprobs": 20, "ignore_eos": True}


def responses_of(server, key):
    return server.client.with_options(api_key=key).responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_exists_only_for_its_own_key(llm, stream):
    with running(llm._engine, api_keys=["a", "b"]) as server:
        own, other = responses_of(server, "a"), responses_of(server, "b")
        response = list(own.create(**SHORT, stream=True))[-1].response if stream else own.create(**SHORT)
        unstored = own.create(**SHORT, store=False)

        for use in (other.retrieve, other.delete, lambda id: other.create(**SHORT, previous_response_id=id)):
            for id in (response.id, unstored.id):
                with pytest.raises(openai.NotFoundError, match="is not known"):
                    use(id)

        with pytest.raises(openai.NotFoundError, match="is not known"):
            other.create(**SHORT | {"input": [{"type": "item_reference", "id": response.output[0].id}]})

        assert own.retrieve(response.id).id == response.id
        assert server.send(f"{RESPONSES}/{response.id}", **{"x-api-key": "a"})[0] == 200
        assert own.create(**SHORT, previous_response_id=response.id).previous_response_id == response.id
        own.delete(response.id)


def test_a_key_that_fills_the_store_loses_its_own_responses(llm):
    with running(llm._engine, api_keys=["a", "b"], response_store_bytes=6000) as server:
        quiet, busy = responses_of(server, "a"), responses_of(server, "b")
        kept = quiet.create(**SHORT)
        first, *_, last = [busy.create(**SHORT) for _ in range(6)]

        assert quiet.retrieve(kept.id).store and busy.retrieve(last.id).store
        with pytest.raises(openai.NotFoundError, match="was dropped"):
            busy.retrieve(first.id)


@pytest.mark.parametrize("path", [TEXT, CHAT, RESPONSES])
def test_a_prefix_is_cached_for_one_key_and_one_salt(llm, path):
    secret = f"{path}: the code is 1234"
    prompt = {TEXT: {"prompt": secret}, CHAT: {"messages": [{"role": "user", "content": secret}]}}
    body = GOOD[path] | prompt.get(path, {"input": secret})

    def is_cached(server, key, salt=None):
        usage = server.send(path, body | {"cache_salt": salt}, Authorization=f"Bearer {key}")[1]["usage"]
        return usage["input_tokens_details" if path == RESPONSES else "prompt_tokens_details"]["cached_tokens"] > 0

    with running(llm._engine, api_keys=["a", "b"]) as server:
        for scope in [("a",), ("b",), ("a", "pepper"), ("b", "pepper"), ("a", "other")]:
            assert [is_cached(server, *scope), is_cached(server, *scope)] == [False, True], scope

    with running(llm._engine) as server:
        for salt in (None, "pepper"):
            assert [is_cached(server, "", salt), is_cached(server, "", salt)] == [False, True]
        assert server.send(path, body | {"cache_salt": ""})[1]["error"]["param"] == "cache_salt"


def test_the_completions_of_a_prompt_share_one_copy_of_it(server, llm, monkeypatch):
    prompts = []
    submit = llm._engine.submit
    monkeypatch.setattr(llm._engine, "submit", lambda new: prompts.append(new.prompt) or submit(new))
    assert server.send(TEXT, GOOD[TEXT] | {"prompt": tokens(2, 9).tolist(), "n": 3})[0] == 200
    assert len(prompts) == 6 and len(set(map(id, prompts))) == 2


def test_waiting_work_is_bounded_in_bytes(llm):
    padded = GOOD[TEXT] | {"user": "a" * 100_000}
    head = f"POST {TEXT} HTTP/1.1\r\nHost: m\r\nContent-Length: 500000\r\n\r\n".encode()

    with running(llm._engine, request_memory_bytes=1_000_000) as server:
        with server.connected() as upload:
            for piece in [head, *[b" " * 1000] * 400]:
                upload.write(piece)
            eventually(lambda: server.metrics()["request_memory_bytes"] == 400_000)
            assert [server.send(TEXT, body)[0] for body in (padded, GOOD[TEXT])] == [429, 200]

        eventually(lambda: server.metrics()["request_memory_bytes"] == 0)
        assert server.send(TEXT, padded)[0] == 200

        scored = {"prompt": [1] * 50, "echo": True, "logprobs": 20, "max_tokens": 0}
        status, refusal = server.send(TEXT, scored | {"n": 100})
        assert status == 400 and "--request-memory-bytes" in refusal["error"]["message"]
        assert server.send(TEXT, scored)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_its_memory_is_ended_even_if_nobody_reads_it(llm, stream):
    with running(llm._engine, request_memory_bytes=4_000_000) as server:
        with server.unread(TEXT, WORDY | {"stream": stream}) as stalled:
            status = stalled.readline()
            eventually(lambda: server.metrics()["generation_tokens_total"])
            eventually(lambda: not any(map(server.metrics().get, ["num_requests_running", "num_requests_waiting"])))
            assert server.metrics()["request_memory_bytes"] <= 2_000_000

            assert (b"200" if stream else b"400") in status
            received = b""
            while b"request_too_large" not in received:
                assert b"total_tokens" not in received and b"[DONE]" not in received
                received += stalled.read(1 << 16)

        assert server.send(TEXT, WORDY | {"n": 2})[0] == 200
        eventually(lambda: server.metrics()["request_memory_bytes"] == 0)


def test_the_largest_request_is_the_first_that_cannot_grow():
    budget = MemoryBudget(1000)
    with budget.account() as large, budget.account() as small:
        large.charge_reply(400)
        small.charge_reply(200)
        with pytest.raises(ApiError, match="are in use") as refusal:
            large.charge_reply(10)
        small.charge_reply(10)
        assert refusal.value.status == 429 and budget.bytes == 610
    assert budget.bytes == 0


def test_a_large_reply_is_written_in_another_way_but_is_the_same(server, monkeypatch):
    def texts():
        body = {"prompt": "Hi", "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 1}
        first_event = server.send(TEXT, body | {"stream": True})[1].partition("\n")[0].removeprefix("data: ")
        return server.send(TEXT, body)[1]["choices"], json.loads(first_event)["choices"]

    usual = texts()
    monkeypatch.setattr("jax_moe.server.generation._LARGE_REQUEST", 0)
    monkeypatch.setattr("jax_moe.server.endpoints.base._LARGE_REPLY", 0)
    assert texts() == usual
