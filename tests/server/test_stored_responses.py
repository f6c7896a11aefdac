"""`store`, `previous_response_id`, and fetching and deleting a response."""

import openai
import pytest

from tests.support.harmony import AFTER_THE_CALL, ANSWER, CALLING, RESULT, WEATHER, expected
from tests.support.servers import running

SHORT = {"model": "m", "input": "Hi", "max_output_tokens": 2}


def respond(server, stream, **options):
    if stream:
        return list(server.client.responses.create(**options, stream=True))[-1].response
    return server.client.responses.create(**options)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_carries_over_a_call_but_not_over_an_answer(harmony_server, script, library, stream):
    prompts = script(CALLING, ANSWER)
    options = {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function", **WEATHER}]}

    first = respond(harmony_server, stream, input="Weather?", **options)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": RESULT}
    second = respond(harmony_server, stream, input=[result], previous_response_id=first.id, **options)
    assert prompts[1] == expected(library, AFTER_THE_CALL)
    assert (second.previous_response_id, second.output_text) == (first.id, "Clear ☀️ skies. Done.")

    harmony_server.client.responses.delete(first.id)  # The second holds its whole conversation.
    respond(harmony_server, stream, model="m", input="Thanks.", previous_response_id=second.id)
    third = library.decode(prompts[2])
    assert RESULT in third and "Clear ☀️ skies. Done.<|end|><|start|>user<|message|>Thanks." in third
    assert "<|channel|>analysis" not in third and "Be brief." not in third


@pytest.mark.parametrize("stream", [False, True])
def test_fetch_and_delete(server, stream):
    response = respond(server, stream, **SHORT, metadata={"a": "b"})
    assert server.client.responses.retrieve(response.id).to_dict() == response.to_dict()
    assert server.metrics()["response_store_bytes"] > 0

    server.client.responses.delete(response.id)
    assert server.metrics()["response_store_bytes"] == 0
    for use in (server.client.responses.retrieve, server.client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="was deleted"):
            use(response.id)


def test_an_id_that_has_gone_says_why(llm):
    with running(llm._engine, response_store_bytes=4000) as server:
        responses = server.client.responses
        unstored = responses.create(**SHORT, store=False)
        too_large = responses.create(**SHORT, metadata={"a": "b" * 4000})
        assert not too_large.store

        used, unused = responses.create(**SHORT), responses.create(**SHORT)
        responses.retrieve(used.id)
        responses.create(**SHORT)
        assert responses.retrieve(used.id).store
        assert 2000 < server.metrics()["response_store_bytes"] <= 4000

        for gone, reason in [(unstored, "set store to false"), (too_large, "is larger than"), (unused, "was dropped")]:
            with pytest.raises(openai.NotFoundError, match=reason):
                responses.create(**SHORT, previous_response_id=gone.id)
