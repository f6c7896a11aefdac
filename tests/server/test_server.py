"""The server on a small model that has a Jinja template, driven by OpenAI's own client."""

import asyncio
import gzip
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import aiohttp
import jax
import numpy as np
import openai
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.kernels.select import reference
from jax_moe import LLM, SamplingParams
from jax_moe.cli import main
from tests.support.checkpoints import END, RETURN, SMALL, greedy_of, logits_of, tokens
from tests.support.servers import eventually, running

MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPT = tokens(20).tolist()
IDS = {"ignore_eos": True, "return_token_ids": True}
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
}


@pytest.fixture(scope="module")
def llm(narrow_model):
    return LLM(narrow_model, **SMALL)


@pytest.fixture
def server(llm):
    with running(llm._engine) as remote:
        yield remote


@pytest.fixture(scope="module")
def theirs(narrow):
    return transformers.AutoTokenizer.from_pretrained(narrow.dense)


@pytest.fixture(scope="module")
def answer(narrow, theirs):
    """The prompt of MESSAGES, and the greedy text of 12 tokens, both by `transformers`."""
    prompt = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    new = greedy_of(narrow.oracle, prompt, 12)
    assert RETURN not in new
    return prompt, theirs.decode(new, skip_special_tokens=True)


def test_chat_completions(server, answer):
    options = {"model": "m", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 12}
    whole = server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for result in (whole, streamed):
        (choice,) = result.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", answer[1], "length")
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(answer[0]), 12)
    assert streamed.usage.prompt_tokens_details.cached_tokens == (len(answer[0]) - 1) // 8 * 8 > 0


def test_responses(server, answer):
    options = {"model": "m", "input": "Hi", "temperature": 0, "max_output_tokens": 12}
    whole, events = (
        server.client.responses.create(**options),
        list(server.client.responses.create(**options, stream=True)),
    )
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == answer[1]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    for result in (whole, events[-1].response):
        assert (result.output_text, result.status, result.usage.output_tokens) == (answer[1], "incomplete", 12)


def test_completions_of_several_prompts(server, narrow, theirs):
    prompts = [PROMPT, [5, 6]]
    want = [theirs.decode(greedy_of(narrow.oracle, each, 9), skip_special_tokens=True) for each in prompts]
    options = {"model": "m", "prompt": prompts, "temperature": 0, "max_tokens": 9, "n": 2, "extra_body": IDS}
    whole = server.client.completions.create(**options)
    assert [choice.text for choice in whole.choices] == [want[0], want[0], want[1], want[1]]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (22, 36)
    texts = [""] * 4
    for chunk in server.client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, narrow, max_tokens):
    ids = PROMPT + greedy_of(narrow.oracle, PROMPT, max_tokens)
    want = np.asarray(jax.nn.log_softmax(logits_of(narrow.oracle, [ids])[0, :-1]))
    options = {"model": "m", "prompt": PROMPT, "temperature": 0, "max_tokens": max_tokens, "echo": True, "logprobs": 1}
    whole = server.client.completions.create(**options)
    chunks = [chunk.choices[0].logprobs for chunk in server.client.completions.create(**options, stream=True)]
    for tables in ([whole.choices[0].logprobs], chunks):
        scores, tops = (
            [x for table in tables for x in getattr(table, name)] for name in ("token_logprobs", "top_logprobs")
        )
        assert scores[0] is tops[0] is None
        np.testing.assert_allclose(scores[1:], want[np.arange(len(want)), ids[1:]], atol=1e-4)
        np.testing.assert_allclose([max(top.values()) for top in tops[1:]], want.max(axis=1), atol=1e-4)
    assert whole.usage.completion_tokens == max_tokens


def test_chat_logprobs(server, narrow, answer):
    options = {"model": "m", "messages": MESSAGES, "temperature": 0, "max_tokens": 12}
    scores = server.client.chat.completions.create(**options, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    want = np.sort(jax.nn.log_softmax(logits_of(narrow.oracle, [answer[0]])[0, -1]))[:-4:-1]
    np.testing.assert_allclose([each.logprob for each in scores[0].top_logprobs], want, atol=1e-4)
    spelt = bytes(byte for each in scores if not each.token.startswith("<|") for byte in each.bytes)
    assert spelt.decode(errors="replace") == answer[1]


def test_seeds_and_penalties_reach_the_engine(llm):
    settings = {"seed": 3, "n": 2, "max_tokens": 15, "top_p": 0.9, "presence_penalty": -2, "frequency_penalty": 0.3}
    want = [choice.token_ids for choice in llm.generate(PROMPT, SamplingParams(**settings, ignore_eos=True))[0].outputs]
    with running(llm._engine) as server:
        result = server.client.completions.create(model="m", prompt=PROMPT, **settings, extra_body=IDS)
    assert [choice.token_ids for choice in result.choices] == want


def test_a_stop_string(server):
    options = {"model": "m", "prompt": "Hello", "temperature": 0, "max_tokens": 50, "extra_body": IDS}
    whole = server.client.completions.create(**options).choices[0].text
    stop = next(whole[at : at + 2] for at in range(3, len(whole)) if whole[at : at + 2].isascii())
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(**options, stop=stop, stream=True)]
    assert ("".join(each.text for each in chunks), chunks[-1].finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_typed_control_token_stays_text(server, monkeypatch, llm):
    prompts, add = [], llm._engine.add
    monkeypatch.setattr(llm._engine, "add", lambda prompt, *rest: prompts.append(prompt) or add(prompt, *rest))
    server.client.chat.completions.create(model="m", messages=[{"role": "user", "content": "<|end|>"}], max_tokens=1)
    assert prompts[0].count(END) == 1


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    assert server.send("/health")[0] == 200
    server.client.completions.create(model="m", prompt=PROMPT, max_tokens=5, extra_body=IDS)
    got = server.metrics()
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "completions_total:length",
        "time_to_first_token_seconds_count",
    )
    assert [got[name] for name in names] == [20, 5, 1, 1]


def test_an_api_key(llm):
    with running(llm._engine, api_keys=["other", "key"]) as server:
        assert server.client.models.list().data
        for headers in ({}, {"Authorization": "Bearer ke"}, {"Authorization": "key"}, {"Authorization": "Bearer é"}):
            status, body = server.send(TEXT, GOOD[TEXT], **headers)
            assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        assert server.send("/health")[0] == 200


BAD = [
    (TEXT, b"{", 400, "not valid JSON"),
    (TEXT, b"\xff\xfe\xfa", 400, "not valid JSON"),
    (TEXT, b"[]", 400, "must be a JSON object"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "NaN is not a JSON number"),
    (TEXT, b'{"prompt": "a", "temperature": 1e999}', 400, "temperature must be"),
    (TEXT, b"[" * 1_000_000, 400, "nested more than 64"),
    (TEXT, b'{"metadata": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested more than 64"),
    (TEXT, {"temperature": 10**400}, 400, "temperature must be"),
    (TEXT, {"prompt": "\ud800"}, 400, "lone surrogate"),
    (TEXT, {"prompt": ""}, 400, "the prompt is empty"),
    (TEXT, {"prompt": [1, "a"]}, 400, "list of integers"),
    (TEXT, {"prompt": [261]}, 400, "outside the vocabulary"),
    (TEXT, {"prompt": [1] * 64}, 400, "no room in the context of 64"),
    (TEXT, {"prompt": "a " * 4_000_000}, 400, "more than 64 tokens"),
    (TEXT, {"prompt": "a" * (9 << 20)}, 413, "limit of 8 MiB"),
    (TEXT, {"n": 10**9}, 400, "n must be"),
    (TEXT, {"n": 600, "prompt": ["a", "b"]}, 400, "up to 1024 completions"),
    (TEXT, {"max_tokens": "3"}, 400, "max_tokens must be an integer"),
    (TEXT, {"stream": 1}, 400, "stream must be true or false"),
    (TEXT, {"stop": ["a"] * 65}, 400, "stop can have up to 64"),
    (TEXT, {"logit_bias": {"5": 1}}, 400, "logit_bias = "),
    (TEXT, {"best_of": 3}, 400, "best_of = 3 is not supported"),
    (TEXT, {"use_beam_search": True}, 400, "use_beam_search is not supported"),
    (TEXT, {"model": "other"}, 404, "is not served here"),
    (CHAT, {"messages": []}, 400, "at least one message"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "messages[0].role must be"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content is missing"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, '"image_url" is not supported'),
    (CHAT, {"response_format": {"type": "json_object"}}, 400, "response_format = "),
    (CHAT, {"tool_choice": "required"}, 400, "tool_choice = "),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, 400, "strict = true"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools need GPT-OSS's harmony"),
    (CHAT, {"reasoning_effort": "low"}, 400, "needs GPT-OSS's harmony"),
    (RESPONSES, {"previous_response_id": "resp_1"}, 400, "previous_response_id is not supported"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, 400, '"web_search" is not supported'),
    ("/v1/embeddings", b"{}", 404, "Not Found"),
]


def test_bad_requests_are_named_and_disturb_nobody(server, narrow):
    want, done = greedy_of(narrow.oracle, PROMPT, 20), threading.Event()

    def bystander():
        results = []
        while not (done.is_set() and results):
            results.append(server.send(TEXT, {"prompt": PROMPT, "temperature": 0, "max_tokens": 20} | IDS)[1])
        return results

    async def send_all():
        async with aiohttp.ClientSession(server.url) as session:
            for path, change, status, message in BAD:
                data = change if isinstance(change, bytes) else json.dumps(GOOD[path] | change)
                async with session.post(path, data=data) as response:
                    error = (await response.json())["error"]
                assert response.status == status and message in error["message"], (message, error)
                assert set(error) == {"message", "type", "param", "code"}

    with ThreadPoolExecutor() as pool:
        others = pool.submit(bystander)
        try:
            asyncio.run(send_all())
            assert server.send(TEXT, gzip.compress(b" " * (20 << 20)), **{"Content-Encoding": "gzip"})[0] == 413
        finally:
            done.set()
        assert all(result["choices"][0]["token_ids"] == want for result in others.result())


NAMES = (
    "model prompt messages input instructions role content type text tools function name arguments parameters id n "
    "echo tool_calls tool_call_id call_id output stream stream_options stop seed top_k top_p temperature logprobs "
    "include top_logprobs reasoning effort stop_token_ids presence_penalty user assistant tool function_call message"
)
names = st.sampled_from(NAMES.split())
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers(2**31) | st.floats() | names | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)


def test_no_body_gives_a_server_error(server):
    @settings(max_examples=400)
    @given(st.sampled_from(list(GOOD)), st.dictionaries(names, values, max_size=2))
    def check(path, changes):
        status, body = server.send(path, GOOD[path] | changes)
        assert status in (200, 400, 404) and '"error": {' not in body

    check()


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
    gauges = "requests_running", "requests_waiting", "kv_cache_usage"
    eventually(lambda: not any(map(server.metrics().get, gauges)))
    assert server.metrics()["completions_total:abort"] > 167


def test_a_full_queue_and_a_stuck_engine(llm, monkeypatch):
    go, step = threading.Event(), llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda: go.wait() and step())
    with running(llm._engine, max_queued=2, stall_seconds=0.2) as server, ThreadPoolExecutor() as pool:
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
    with running(llm._engine, max_queued=12) as server, server.unread(TEXT, WORDY | {"stream": True}) as stalled:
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
            if request and request.tokens[:2] == [7, 7] and len(request.tokens) > 4:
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


def test_the_load_test(server, capsys):
    sizes = ["--requests=6", "--concurrency=3", "--input-tokens=10", "--output-tokens=7"]
    assert main(["bench", "load", f"--url={server.url}", "--json", *sizes]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (
        row["tok_per_s"] > 0
        and 0 < row["first_token_p50_ms"] <= row["first_token_p99_ms"]
        and row["per_token_p50_ms"] > 0
    )
    assert server.metrics()["generation_tokens_total"] == 2 + 6 * 7
    assert main(["bench", "load", f"--url={server.url}"]) == 1
    assert "answered 400" in capsys.readouterr().err
