"""Structured output with no script: the models have seeded weights, and by themselves say only noise."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import jax_moe
from jax_moe import SamplingParams, StructuredOutputsParams
from jax_moe.text.grammar.trial import Trials
from jax_moe.text.harmony.tokens import CALL, END
from tests.support import checkpoints
from tests.support.requests import CHAT, GOOD, MESSAGES, RESPONSES, TEXT
from tests.support.schemas import varied_schema
from tests.support.servers import eventually

COMPACT = {"x-guidance": {"whitespace_flexible": False}}
SIZE = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "M"]}},
    "required": ["size"],
    "additionalProperties": False,
    **COMPACT,
}
SIZES = [{"size": "S"}, {"size": "M"}]
BRIEF = {"seed": 0, "logit_bias": {END: 100}}  # Noise would reason for ever.


@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_varied_schemas_in_the_real_vocabulary(harmony_llm, count):
    schemas = [varied_schema(seed) | ({} if seed % 8 == 7 else COMPACT) for seed in range(count)]
    params = [
        SamplingParams(**BRIEF | {"seed": seed}, max_tokens=None, structured_outputs=StructuredOutputsParams(json=each))
        for seed, each in enumerate(schemas)
    ]
    results = harmony_llm.chat([MESSAGES] * len(schemas), params, use_tqdm=False)

    for schema, result in zip(schemas, results, strict=True):
        (reply,) = result.outputs
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.content), schema, format_checker=jsonschema.FormatChecker())


def test_every_route_and_every_one_of_n(server):
    nested = {"type": "json_schema", "json_schema": {"name": "size", "schema": SIZE}}
    options = {"model": "m", "n": 3, "seed": 0, "max_tokens": 20, "extra_body": {"response_format": nested}}
    texts = [choice.text for choice in server.client.completions.create(prompt="Hi", **options).choices]
    chat = server.client.chat.completions.create(messages=MESSAGES, **options)
    texts += [choice.message.content for choice in chat.choices]

    text_format = {"type": "json_schema", "name": "size", "schema": SIZE}
    response = server.client.responses.create(model="m", input="Hi", text={"format": text_format})
    texts.append(response.output_text)

    assert len(texts) == 7 and all(json.loads(text) in SIZES for text in texts)
    assert response.text.format.schema_ == SIZE


def test_vllms_field_and_a_reply_that_is_cut_off(server):
    digits = {"structured_outputs": {"regex": "[0-9]{9}"}}
    text = server.send(TEXT, GOOD[TEXT] | digits)[1]["choices"][0]
    chat = server.send(CHAT, GOOD[CHAT] | digits)[1]["choices"][0]
    response = server.send(RESPONSES, GOOD[RESPONSES] | digits)[1]

    assert (text["finish_reason"], chat["finish_reason"], response["status"]) == ("length", "length", "incomplete")
    assert re.fullmatch(
        "[0-9]{6}", text["text"] + chat["message"]["content"] + response["output"][0]["content"][0]["text"]
    )

    opening = server.send(TEXT, GOOD[TEXT] | {"response_format": {"type": "json_object"}})[1]["choices"][0]
    assert opening["text"].startswith("{")


def test_a_tool_that_must_be_called(harmony_server, harmony_llm):
    functions = [{"name": "order", "parameters": SIZE}, {"name": "reorder", "parameters": SIZE, "strict": True}]
    nested = [{"type": "function", "function": function} for function in functions]
    flat = [{"type": "function", **function} for function in functions]

    body = {"messages": MESSAGES, "tools": nested, "tool_choice": "required", **BRIEF}
    (choice,) = harmony_server.send(CHAT, body)[1]["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) in SIZES

    named = {"type": "function", "name": "order"}
    response = harmony_server.send(RESPONSES, {"input": "Hi", "tools": flat, "tool_choice": named, **BRIEF})[1]
    assert response["tool_choice"] == named and response["output"][-1]["name"] == "order"
    assert json.loads(response["output"][-1]["arguments"]) in SIZES

    named = {"type": "function", "function": {"name": "reorder"}}
    (result,) = harmony_llm.chat(MESSAGES, SamplingParams(max_tokens=None, **BRIEF), tools=nested, tool_choice=named)
    (call,) = result.outputs[0].tool_calls
    assert call.function.name == "reorder" and json.loads(call.function.arguments) in SIZES


def test_without_tools_no_call_can_be_drawn(harmony_server, library):
    (to,) = library.encode(" to")
    body = {"messages": MESSAGES, "max_tokens": 2, "seed": 0, "return_token_ids": True}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}

    def drawn(favourite, **fields):
        return harmony_server.send(CHAT, body | fields | {"logit_bias": {favourite: 100}})[1]["choices"][0]["token_ids"]

    assert drawn(CALL, **tools) == [CALL] and drawn(to, **tools) == [to, to]
    assert CALL not in drawn(CALL)
    assert drawn(to, **tools, tool_choice="none")[0] != to
    assert [token == to for token in drawn(to)] == [False, True]  # Only after the role does it begin a recipient.


def test_a_strict_tool_that_cannot_be_enforced_is_refused(harmony_server):
    tool = {"type": "function", "name": "f", "parameters": {"minContains": 2}, "strict": True}
    status, body = harmony_server.send(RESPONSES, GOOD[RESPONSES] | {"tools": [tool]})
    assert status == 400 and "minContains" in body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_midway_is_an_error_reply(server, stream):
    endless = {"grammar": 'start: "ab" endless\nendless: endless "c"'}
    for path, body in {TEXT: {"prompt": "Hi"}, CHAT: {"messages": MESSAGES}, RESPONSES: {"input": "Hi"}}.items():
        status, reply = server.send(path, body | {"structured_outputs": endless, "stream": stream})
        assert status == (200 if stream else 400) and "the schema or grammar failed after" in str(reply)


def test_grammars_that_are_compiling_hold_up_no_other_request(server, monkeypatch):
    started = []
    may_finish = threading.Event()
    safe_source = Trials.safe_source

    def slow(trials, structured):
        started.append(structured)
        assert may_finish.wait(60)
        return safe_source(trials, structured)

    monkeypatch.setattr(Trials, "safe_source", slow)
    body = GOOD[TEXT] | {"structured_outputs": {"choice": ["zz"]}}
    with ThreadPoolExecutor(40) as pool:  # More than the threads that prepare requests.
        with server.unread(TEXT, body):  # Its client hangs up, while the others wait for the same grammar.
            eventually(lambda: started)
            waiting = [pool.submit(server.send, TEXT, body) for _ in range(40)]
        assert server.send(TEXT, GOOD[TEXT])[0] == 200
        may_finish.set()
    assert [each.result()[1]["choices"][0]["text"] for each in waiting] == ["zz"] * 40
    assert len(started) == 2  # Once in the front end, and once in the engine.


def test_granite(tmp_path):
    checkpoints.write_granite(tmp_path, eos_token_id=checkpoints.RETURN, vocab_size=261)
    checkpoints.write_tokenizer(tmp_path)
    params = SamplingParams(max_tokens=20, structured_outputs=StructuredOutputsParams(json=SIZE))
    (result,) = jax_moe.LLM(tmp_path, max_model_len=64).chat(MESSAGES, params)
    assert json.loads(result.outputs[0].content) in SIZES
