"""What agents send and expect beyond a plain tool call. GPT-OSS's tokens are scripted."""

import json
import re

import openai
import pytest

from jax_moe.server.parsing import conversation
from jax_moe.server.store import ResponseStore
from tests.support.harmony import AFTER_THE_CALL, ANSWER, ARGUMENTS, CALLING, RESULT, THOUGHT, WEATHER, expected
from tests.support.requests import CHAT, RESPONSES

QUESTION = {"role": "user", "content": "Weather?"}
TOOL = {"type": "function", **WEATHER}
ASKED = {"model": "m", "instructions": "Be brief.", "tools": [TOOL], "input": [QUESTION]}
PREAMBLE = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
SECOND_THOUGHT = THOUGHT.replace("Ask the tool.", "Now.")

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def respond(server, stream=False, **options):
    """Return the response as JSON, once the `openai` package has checked it."""
    result = server.client.responses.create(model="m", stream=stream, extra_body=ASKED | options)
    response = list(result)[-1].response if stream else result
    return openai.types.responses.Response.model_validate(response.to_dict()).to_dict()


def result_of(call):
    return {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}


@streamed_or_not
def test_a_namespace_is_offered_and_a_hosted_tool_is_not(harmony_server, script, library, stream, caplog):
    conversation._warn_once.cache_clear()
    namespace = {"type": "namespace", "name": "helpers", "description": "They help.", "tools": [TOOL]}
    tools = [TOOL, namespace, {"type": "web_search", "external_web_access": False}]
    prompts = script(CALLING.replace("functions.", "functions.helpers__"), CALLING)

    first = respond(harmony_server, stream, tools=tools)
    call = first["output"][-1]
    assert (call["namespace"], call["name"]) == ("helpers", "weather")
    assert [tool["type"] for tool in first["tools"]] == ["function", "namespace"]

    second = respond(harmony_server, stream, tools=tools, input=[QUESTION, *first["output"], result_of(call)])
    assert "namespace" not in second["output"][-1]
    prompt = library.decode(prompts[1])
    assert "// They help.\ntype helpers__weather = " in prompt and "web_search" not in prompt
    assert "to=functions.helpers__weather" in prompt and "<|start|>functions.helpers__weather to=assistant" in prompt
    assert caplog.text.count("the hosted tool web_search") == 1

    with pytest.raises(openai.BadRequestError, match="would know as 'helpers__weather'"):
        respond(harmony_server, tools=[namespace, TOOL | {"name": "helpers__weather"}])


@pytest.mark.parametrize(
    ("path", "body", "tool"),
    [
        (CHAT, {"messages": [QUESTION], "max_tokens": 1}, {"type": "function", "function": WEATHER}),
        (RESPONSES, {"input": [QUESTION], "max_output_tokens": 1}, TOOL),
        ("/v1/messages", {"messages": [QUESTION], "max_tokens": 1}, {"name": "weather", "input_schema": {}}),
    ],
)
def test_two_tools_of_one_name_are_refused(harmony_server, path, body, tool):
    status, refusal = harmony_server.send(path, body | {"tools": [tool, tool]})
    assert status == 400 and "2 functions that the model would know as 'weather'" in refusal["error"]["message"]
    assert harmony_server.send(path, body | {"tools": [tool]})[0] == 200


def test_references_stand_for_stored_items(harmony_server, script, library):
    prompts = script(CALLING, ANSWER)
    first = respond(harmony_server)
    thought, call = first["output"]
    references = [{"type": "item_reference", "id": thought["id"]}, {"id": call["id"]}]
    respond(harmony_server, input=[QUESTION, *references, result_of(call)])
    assert prompts[1] == expected(library, AFTER_THE_CALL)

    for unknown in ("rs_1", thought["id"] + "0"):
        with pytest.raises(openai.NotFoundError, match="no stored response has the item"):
            respond(harmony_server, input=[{"id": unknown}])
    with pytest.raises(openai.BadRequestError, match="past the limit of 8 MiB"):
        respond(harmony_server, input=[{"id": call["id"]}] * 60_000)

    harmony_server.client.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError, match="was deleted"):
        respond(harmony_server, input=references)


@streamed_or_not
def test_a_preamble_has_its_phase_and_keeps_its_place(harmony_server, script, library, stream):
    prompts = script(THOUGHT + PREAMBLE + CALLING.replace(THOUGHT, SECOND_THOUGHT), PREAMBLE + ANSWER)
    calling = respond(harmony_server, stream)
    items = [QUESTION, *calling["output"], result_of(calling["output"][-1])]

    without_phases = [{name: value for name, value in item.items() if name != "phase"} for item in items]
    respond(harmony_server, input=without_phases)
    respond(harmony_server, input=items[-1:], previous_response_id=calling["id"])
    answer = respond(harmony_server, stream, input=items)
    want = expected(library, AFTER_THE_CALL.replace(THOUGHT, THOUGHT + PREAMBLE + SECOND_THOUGHT))
    assert prompts[1:] == [want] * 3

    assert [item.get("phase") for item in answer["output"]] == ["commentary", None, "final_answer"]
    respond(harmony_server, input=[QUESTION, *answer["output"], QUESTION])
    assert f"{PREAMBLE}<|channel|>final<|message|>Clear" in library.decode(prompts[-1])


def test_reasoning_comes_from_encrypted_content_or_else_from_a_summary(harmony_server, script, library):
    prompts = script(CALLING)
    thought, call = respond(harmony_server, store=False, include=["reasoning.encrypted_content"])["output"]
    ours = {"encrypted_content": thought["encrypted_content"], "summary": [{"type": "summary_text", "text": "Ask."}]}
    foreign = {"encrypted_content": "gAAAA", "summary": [{"type": "summary_text", "text": "Ask the tool."}]}

    for fields in (ours, foreign):
        respond(harmony_server, input=[QUESTION, {"type": "reasoning", **fields}, call, result_of(call)])
    assert prompts[1:] == [expected(library, AFTER_THE_CALL)] * 2


@streamed_or_not
@pytest.mark.parametrize("store", [True, False])
def test_reasoning_that_is_not_shown_is_kept_by_the_calls_id(harmony_server, script, library, stream, store):
    want = expected(library, AFTER_THE_CALL if store else AFTER_THE_CALL.replace(THOUGHT, ""))
    hidden = {"include_reasoning": False, "store": store}

    prompts = script(CALLING)
    (call,) = respond(harmony_server, stream, **hidden)["output"]
    respond(harmony_server, input=[QUESTION, call, result_of(call)])
    assert prompts[1] == want

    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    body = {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}
    reply = str(harmony_server.send(CHAT, body | hidden | {"stream": stream})[1])
    assert "Ask" not in reply

    (call_id,) = re.findall(r"call_[0-9a-f]{24}", reply)
    call = {"id": call_id, "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": call_id, "content": RESULT}]
    harmony_server.send(CHAT, body)
    assert prompts[-1] == harmony_server.send("/tokenize", body)[1]["tokens"] == want

    messages.insert(2, {"role": "assistant", "reasoning": "Now."})  # The client's own wins.
    harmony_server.send(CHAT, body)
    assert prompts[-1] == expected(library, AFTER_THE_CALL.replace(THOUGHT, SECOND_THOUGHT))


def test_kept_reasoning_is_bounded_and_belongs_to_one_key():
    store = ResponseStore(max_bytes=4000)
    store.keep_reasoning("a", "call_0", "secret")
    for number in range(1, 10):
        store.keep_reasoning("b", f"call_{number}", "b" * 1000)

    assert (store.reasoning_before("a", "call_0"), store.reasoning_before("b", "call_0")) == ("secret", "")
    assert store.reasoning_before("b", "call_9") and not store.reasoning_before("b", "call_1")
    assert store.bytes <= 4000


@pytest.mark.parametrize(
    ("city", "enforces_the_rest"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[0-9.]+$"}, True),
        ({"type": "file"}, False),
        ({"type": "integer", "minimum": 1e30}, False),
    ],
)
def test_a_required_call_to_a_tool_that_cannot_be_enforced(harmony_server, script, city, enforces_the_rest):
    tool = TOOL | {"parameters": {"properties": {"city": city}, "required": ["city"]}}
    body = ASKED | {"tools": [tool], "tool_choice": "required"}
    script(CALLING, CALLING.replace(ARGUMENTS, "{}"))
    assert harmony_server.send(RESPONSES, body)[1]["output"][-1]["arguments"] == ARGUMENTS
    assert harmony_server.send(RESPONSES, body)[0] == (400 if enforces_the_rest else 200)

    status, reply = harmony_server.send(RESPONSES, body | {"tools": [tool | {"strict": True}]})
    assert status == 400 and "the schema or grammar is not supported" in reply["error"]["message"]


def test_fields_of_newer_clients(harmony_server, script, library):
    prompts = script(ANSWER)
    refusal = {"role": "assistant", "id": "msg_1", "content": [{"type": "refusal", "refusal": "No."}]}
    direct = {"allowed_callers": ["direct"]}

    respond(harmony_server, input=[refusal, QUESTION], tools=[TOOL | direct], reasoning={"context": "auto"})
    for said in (refusal, {"role": "assistant", "refusal": "No.", "audio": None}):
        messages = [{"role": "system", "content": "Be brief."}, said, QUESTION | {"id": "2"}]
        harmony_server.send(CHAT, {"messages": messages, "tools": [{"type": "function", "function": WEATHER | direct}]})
    assert prompts[0] == prompts[1] == prompts[2] and "final<|message|>No.<|end|>" in library.decode(prompts[0])


def streamed_items(server, body):
    """Codex and the AI SDK take the items from their events, and not from the finished response."""
    events = list(map(json.loads, re.findall("^data: (.*)", server.send(RESPONSES, body | {"stream": True})[1], re.M)))
    assert events[-1]["type"] == "response.completed"
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


def test_requests_in_the_shape_of_codex(harmony_server, script, library):
    """As version 0.177 sends them, with shorter texts and fewer tools."""

    def said(role, text):
        return {"type": "message", "id": "msg_01", "role": role, "content": [{"type": "input_text", "text": text}]}

    function = TOOL | {"description": "Tell it.", "strict": False}
    namespace = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function]}
    body = {
        "model": "m",
        "input": [said("developer", "Be brief."), said("user", "Weather?")],
        "tools": [function, namespace, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "01",
        "client_metadata": {"session_id": "01"},
    }
    prompts = script(CALLING.replace(THOUGHT, THOUGHT + PREAMBLE), ANSWER)
    items = streamed_items(harmony_server, body)
    body["input"] += [*items, result_of(items[-1]) | {"id": "fco_01"}]
    assert streamed_items(harmony_server, body)[-1]["content"][0]["text"] == "Clear ☀️ skies. Done."
    assert f"{THOUGHT}{PREAMBLE} to=functions.weather" in library.decode(prompts[1])


@streamed_or_not
def test_requests_in_the_shape_of_vercels_ai_sdk(harmony_server, script, library, stream):
    """As `@ai-sdk/openai` 3.0 sends them."""
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **WEATHER["parameters"]}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    body = {"model": "m", "tools": [TOOL | {"parameters": schema}], "tool_choice": "auto"}
    body["input"] = [{"role": "system", "content": "Be brief."}, question]

    def step():
        return streamed_items(harmony_server, body) if stream else harmony_server.send(RESPONSES, body)[1]["output"]

    prompts = script(CALLING.replace(THOUGHT, THOUGHT + PREAMBLE), ANSWER)
    *others, call = step()
    body["input"] += [{"type": "item_reference", "id": item["id"]} for item in others]
    body["input"] += [{name: call[name] for name in ("type", "call_id", "name", "arguments")}, result_of(call)]
    assert step()[-1]["content"][0]["text"] == "Clear ☀️ skies. Done."
    assert prompts[1] == expected(library, AFTER_THE_CALL.replace(THOUGHT, THOUGHT + PREAMBLE))
