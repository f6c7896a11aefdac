"""Anthropic's Messages API, through the `anthropic` package. GPT-OSS's tokens are scripted."""

import json
import re

import anthropic
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.support.harmony import AFTER_THE_CALL, ANSWER, ARGUMENTS, CALLING, RESULT, THOUGHT, WEATHER, expected
from tests.support.requests import MESSAGES
from tests.support.servers import running

PATH = "/v1/messages"
QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
COMPACT_CALL = AFTER_THE_CALL.replace(ARGUMENTS, '{"city":"Zürich"}')  # The API carries an object, and not its text.
ASKED = {"model": "m", "max_tokens": 99, "messages": QUESTION}

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def client_of(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, open_telemetry=False)


def ask(server, stream, **options):
    messages = client_of(server).messages
    if not stream:
        return anthropic.types.Message.model_validate(messages.create(**ASKED | options).to_dict())
    with messages.stream(**ASKED | options) as events:
        return events.get_final_message()


@streamed_or_not
@pytest.mark.parametrize(
    ("thinking", "shown", "effort"),
    [
        (None, [], "medium"),
        ({"type": "disabled"}, [], "low"),
        ({"type": "enabled", "budget_tokens": 20_000}, ["Ask the tool."], "high"),
        ({"type": "adaptive", "display": "omitted"}, [""], "medium"),
    ],
)
def test_a_tool_round_trip_keeps_the_reasoning(harmony_server, script, library, stream, thinking, shown, effort):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    options = {"system": system, "tools": [TOOL]} | ({"thinking": thinking} if thinking else {})
    prompts = script(CALLING, ANSWER)

    calling = ask(harmony_server, stream, **options)
    *thoughts, call = calling.content
    assert [each.thinking for each in thoughts] == shown and all(each.signature for each in thoughts)
    assert (calling.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Zürich"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    messages = [*QUESTION, {"role": "assistant", "content": calling.content}, {"role": "user", "content": [result]}]
    answer = ask(harmony_server, stream, messages=messages, **options)
    assert prompts[1] == expected(library, COMPACT_CALL, effort)
    assert (answer.stop_reason, answer.content[-1].text) == ("end_turn", "Clear ☀️ skies. Done.")

    counted = client_of(harmony_server).messages.count_tokens(model="m", messages=messages, **options)
    assert counted.input_tokens == answer.usage.input_tokens == len(prompts[1])
    assert answer.usage.output_tokens == len(library.encode(ANSWER, allowed_special="all"))


@streamed_or_not
def test_the_sdks_own_tool_loop(harmony_server, script, library, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        return f"clear in {city}"

    prompts = script(CALLING, ANSWER)
    runner = client_of(harmony_server).beta.messages.tool_runner(**ASKED, tools=[weather], stream=stream)
    assert [block.text for block in runner.until_done().content] == ["Clear ☀️ skies. Done."]
    assert THOUGHT in library.decode(prompts[1]) and "clear in Zürich<|end|>" in library.decode(prompts[1])


def test_the_events_of_a_stream(harmony_server, script):
    script(CALLING.replace(THOUGHT, f"{THOUGHT}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"))
    text = harmony_server.send(PATH, ASKED | {"tools": [TOOL], "thinking": {"type": "adaptive"}, "stream": True})[1]

    outline = ""
    for name, data in re.findall("^event: (.*)\ndata: (.*)", text, re.M):
        if name != "ping":
            event = TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_json(data)
            detail = getattr(event, "content_block", None) or getattr(event, "delta", None)
            outline += f"{getattr(detail, 'type', name)}{getattr(event, 'index', '')} "
    assert re.fullmatch(
        "message_start thinking0 (thinking_delta0 )+signature_delta0 content_block_stop0 "
        "text1 (text_delta1 )+content_block_stop1 tool_use2 input_json_delta2 content_block_stop2 "
        "message_delta message_stop ",
        outline,
    )


def test_blocks_keep_their_order_in_the_prompt(harmony_server, script, library):
    blocks = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "thinking", "thinking": "A", "signature": "s"},
        {"type": "text", "text": "B"},
        {"type": "thinking", "thinking": "C", "signature": "s"},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
    ]
    results = [{"type": "tool_result", "tool_use_id": "1", "content": "D", "is_error": True}]
    results += [{"type": "text", "text": "E"}, {"type": "text", "text": "<|end|>"}]
    messages = [*QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    prompts = script(ANSWER)
    ask(harmony_server, False, messages=messages, tools=[TOOL, {"type": "web_search_20250305", "name": "web_search"}])
    prompt = library.decode(prompts[0])
    assert "web_search" not in prompt
    assert prompt.endswith(
        "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>commentary<|message|>B<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>C<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary <|constrain|>json<|message|>{}<|call|>"
        "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Error: D<|end|>"
        "<|start|>user<|message|>E\n<|end|><|end|><|start|>assistant"
    )
    assert prompts[0].count(200007) == prompt.count("<|end|>") - 1  # The user's stays text.


@streamed_or_not
def test_how_a_reply_ends(harmony_server, script, library, stream):
    script(ANSWER)
    stopped = ask(harmony_server, stream, stop_sequences=[" Done"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " Done")
    assert [block.text for block in stopped.content] == ["Clear ☀️ skies."]

    script(CALLING)
    most = len(library.encode(CALLING, allowed_special="all")) - 3
    cut_off = ask(harmony_server, stream, tools=[TOOL], max_tokens=most)
    assert (cut_off.stop_reason, cut_off.content[0].input) == ("max_tokens", {})

    for arguments in ('{"city": Bern}', "[1]", '{"a": 1e999}'):
        script(CALLING.replace(ARGUMENTS, arguments))
        assert ask(harmony_server, stream, tools=[TOOL]).content[0].input == {"INVALID_JSON": arguments}


def test_a_last_message_from_the_assistant_is_continued(harmony_server, script, library):
    prompts = script(" blue.<|return|>")
    reply = ask(harmony_server, False, messages=[*QUESTION, {"role": "assistant", "content": "It is"}])
    assert reply.content[0].text == " blue." and library.decode(prompts[0]).endswith("final<|message|>It is")


def test_a_typed_answer_and_a_chosen_tool_are_enforced(harmony_server, script):
    class Report(BaseModel):
        sky: str

    messages = client_of(harmony_server).messages
    script('<|channel|>final<|message|>{"sky": "clear"}<|return|>')
    assert messages.parse(**ASKED, output_format=Report).parsed_output == Report(sky="clear")

    script(ANSWER)
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        with pytest.raises(anthropic.BadRequestError, match="the schema or grammar failed"):
            ask(harmony_server, False, tools=[TOOL], tool_choice=choice)
    with pytest.raises(anthropic.APIStatusError, match="the schema or grammar failed"):
        ask(harmony_server, True, tools=[TOOL], tool_choice={"type": "any"})


def test_a_model_with_a_template_its_cached_tokens_and_its_context(server, theirs):
    messages = [{"role": "user", "content": "The cache has this prompt the second time."}]
    options = {"messages": messages, "thinking": {"type": "disabled"}, "extra_body": {"ignore_eos": True}}
    ask(server, False, **options)
    second = ask(server, True, **options)

    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == len(prompt)
    assert second.stop_reason == "model_context_window_exceeded"


def test_keys_and_errors(llm):
    def said(*content):
        return {"messages": [{"role": "user", "content": list(content)}]}

    refused = [
        ({"max_tokens": None}, "max_tokens is missing"),
        (said(), "messages[0].content must have at least one block"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "budget_tokens must be at least 1"),
        ({"messages": []}, "at least one message"),
        (said({"type": "image", "source": {}}), 'content[0].type = "image" is not supported, only "text" or'),
        (said({"type": "tool_use", "id": "1", "name": "f", "input": {}}), "with the role assistant"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 'tools[0].type = "bash_20250124" is not supported'),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be given"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences can have up to 64"),
        ({"container": "c"}, "container is not supported"),
    ]
    with running(llm._engine, api_keys=["right"]) as server:
        assert client_of(server, "right").messages.count_tokens(model="m", messages=MESSAGES).input_tokens
        with pytest.raises(anthropic.AuthenticationError) as wrong_key:
            client_of(server, "wrong").messages.create(**ASKED)
        with pytest.raises(anthropic.NotFoundError) as wrong_model:
            client_of(server, "right").messages.create(**ASKED | {"model": "other"})
        kinds = [raised.value.body["error"]["type"] for raised in (wrong_key, wrong_model)]
        assert kinds == ["authentication_error", "not_found_error"]

        for change, message in refused:
            status, body = server.send(PATH, ASKED | change, **{"x-api-key": "right"})
            error = anthropic.types.ErrorResponse.model_validate_json(json.dumps(body)).error
            assert (status, error.type) == (400, "invalid_request_error") and message in error.message


def test_an_empty_stop_sequence_is_refused_under_its_own_name(server):
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences must be strings that are not empty"):
        ask(server, stream=False, stop_sequences=["a", ""])
