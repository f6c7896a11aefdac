"""The fields and routes with which evaluations and trainers read tokens, as vLLM has them."""

import importlib.metadata
import json
import re

import jax
import pytest

from tests.support.checkpoints import logits_of
from tests.support.requests import CHAT, GOOD, IDS, TEXT


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_prompt_logprobs(server, narrow, theirs, path):
    response = server.send(path, GOOD[path] | IDS | {"prompt_logprobs": 2})[1]
    holder = response if path == CHAT else response["choices"][0]
    ids, (first, *positions) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert first is None

    logprobs = jax.nn.log_softmax(logits_of(narrow.oracle, [ids])[0])
    for token, scores, want in zip(ids[1:], positions, logprobs[:-1], strict=True):
        order = (-want).argsort().tolist()
        assert set(scores) == set(map(str, [token, *order[:2]]))
        logprob = pytest.approx(float(want[token]), abs=1e-3)
        entry = {"logprob": logprob, "rank": order.index(token) + 1, "decoded_token": theirs.decode([token])}
        assert scores[str(token)] == entry


def test_tokens_as_ids_beside_an_echo_with_fewer_logprobs(server):
    options = IDS | {"return_tokens_as_token_ids": True}
    (choice,) = server.send(TEXT, GOOD[TEXT] | options | {"echo": True, "logprobs": 0, "prompt_logprobs": 3})[1][
        "choices"
    ]
    names = [f"token_id:{token}" for token in choice["prompt_token_ids"] + choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert [list(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [[name] for name in names[1:]]
    assert len(choice["prompt_logprobs"][1]) >= 3

    (choice,) = server.send(CHAT, GOOD[CHAT] | options | {"logprobs": True})[1]["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == [f"token_id:{t}" for t in choice["token_ids"]]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_which_chunks_have_counts(server, path):
    def chunks(**options):
        text = server.send(path, GOOD[path] | {"stream": True, "stream_options": options})[1]
        return list(map(json.loads, re.findall("^data: ({.*)", text, re.M)))

    *earlier, last = chunks(include_usage=True)
    assert {chunk["usage"] for chunk in earlier} == {None} and last["usage"]["total_tokens"]
    assert not any("usage" in chunk for chunk in chunks())

    *earlier, last = chunks(include_usage=True, continuous_usage_stats=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in earlier]
    assert counts == sorted(counts) and earlier[-1]["usage"] == last["usage"]


def test_tokenizer_info_and_version(server, theirs):
    info = server.send("/tokenizer_info")[1]
    assert (info["chat_template"], info["tokenizer_class"]) == (theirs.chat_template, type(theirs).__name__)
    assert server.send("/version")[1] == {"version": importlib.metadata.version("jax-moe")}
