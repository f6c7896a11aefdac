"""The routes with GPT-OSS's real vocabulary. No trained GPT-OSS runs here, so the model's tokens are scripted."""

import dataclasses
import json
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import TypeAdapter

from jax_moe import SamplingParams
from jax_moe.cli import main
from tests.support.harmony import AFTER_THE_CALL, ANSWER, ARGUMENTS, CALLING, RESULT, THOUGHT, WEATHER, expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_chat_completions(harmony_server, script, library, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    options = {
        "model": "m",
        "messages": messages,
        "tools": [{"type": "function", "function": WEATHER}],
        "reasoning_effort": "high",
    }

    def ask():
        if not stream:
            return openai.types.chat.ChatCompletion.model_validate(
                harmony_server.send("/v1/chat/completions", options)[1]
            ).choices[0]
        state = ChatCompletionStreamState()
        for chunk in harmony_server.client.chat.completions.create(**options, stream=True):
            state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
        return state.get_final_completion().choices[0]

    script(CALLING)
    choice = ask()
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == (
        "tool_calls",
        "Ask the tool.",
        None,
    )
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)

    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    prompts, choice = script(ANSWER), ask()
    assert prompts == [expected(library, AFTER_THE_CALL, "high")]
    assert (choice.finish_reason, choice.message.content) == ("stop", "Clear ☀️ skies. Done.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_responses(harmony_server, script, library, stream):
    items = [{"role": "user", "content": "Weather?"}]
    options = {"model": "m", "input": items, "instructions": "Be brief.", "tools": [{"type": "function", **WEATHER}]}
    options["reasoning"] = {"effort": "low"}

    def ask():
        if not stream:
            return openai.types.responses.Response.model_validate(
                harmony_server.client.responses.create(**options).to_dict()
            )
        for line in re.findall(
            "^data: (.*)",
            harmony_server.send("/v1/responses", json.loads(json.dumps(options)) | {"stream": True})[1],
            re.M,
        ):
            TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json(line)
        with harmony_server.client.responses.stream(**options) as events:
            deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
            response = events.get_final_response()
        assert deltas == "".join(getattr(item, "arguments", None) or item.content[0].text for item in response.output)
        return response

    script(CALLING)
    thought, call = ask().output
    assert (thought.content[0].text, call.name, call.arguments) == ("Ask the tool.", "weather", ARGUMENTS)

    items += [
        thought.to_dict(),
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT},
    ]
    prompts, response = script(ANSWER), ask()
    assert prompts[0] == expected(library, AFTER_THE_CALL, "low")
    assert (response.status, response.output_text) == ("completed", "Clear ☀️ skies. Done.")
    assert response.usage.output_tokens_details.reasoning_tokens == len(library.encode("It is clear. Done."))


def test_a_stop_string_cuts_only_the_final_content(harmony_server, script):
    script(ANSWER)
    messages = [{"role": "user", "content": "Weather?"}]
    (choice,) = harmony_server.client.chat.completions.create(model="m", messages=messages, stop=" Done").choices
    assert (choice.message.reasoning, choice.message.content) == ("It is clear. Done.", "Clear ☀️ skies.")


def test_a_reply_cut_off_anywhere_is_the_text_so_far(harmony_server, script, library):
    script(ANSWER)
    for count in range(1, len(library.encode(ANSWER, allowed_special="all"))):
        body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": count, "temperature": 0}
        message = harmony_server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]
        assert "It is clear. Done.".startswith(message.get("reasoning", ""))
        assert "Clear ☀️ skies. Done.".startswith(message["content"].rstrip("\ufffd"))
    assert message["content"] == "Clear ☀️ skies. Done."


def test_a_reply_that_ends_inside_a_recipient_has_no_content_and_says_length(harmony_server, script, library):
    script(CALLING)
    body = {"messages": [{"role": "user", "content": "?"}], "tools": [{"type": "function", "function": WEATHER}]}
    begun = f"{THOUGHT}<|channel|>commentary"

    for recipient in (" to", " to=", " to=functions", " to=functions.weather"):
        count = len(library.encode(begun + recipient, allowed_special="all"))
        (choice,) = harmony_server.send("/v1/chat/completions", body | {"max_tokens": count})[1]["choices"]
        assert not choice["message"]["content"] and not choice["message"].get("tool_calls")
        assert choice["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_count_the_characters_of_the_text(harmony_server, script, stream):
    script("<|start|> 🦩 dann<|return|>")
    options = {"model": "m", "prompt": "Ein 🦩 fliegt 龘 heute", "echo": True, "logprobs": 0, "stream": stream}
    result = harmony_server.client.completions.create(**options)
    choices = [chunk.choices[0] for chunk in result] if stream else result.choices

    text = "".join(choice.text for choice in choices)
    offsets = {}
    for choice in choices:
        offsets.update(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert text == "Ein 🦩 fliegt 龘 heute 🦩 dann"
    assert [offsets[token] for token in (" heute", "<|start|>", " dann", "<|return|>")] == [14, 20, 22, len(text)]


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_python_the_command_and_the_server_have_one_prompt_and_one_reply(
    harmony_llm, harmony_server, script, library, tmp_path, monkeypatch, capsys
):
    calls = [call("1", "weather", ARGUMENTS), call("2", "clock", "{}")]
    messages = [
        {"role": "system", "content": "A"},
        {"role": "user", "content": "B"},
        {"role": "assistant", "content": "C", "tool_calls": None},
        {"role": "assistant", "content": "D", "tool_calls": []},
        {"role": "system", "content": "E"},
        {"role": "assistant", "content": None, "reasoning": "F", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": "noon"},
        {"role": "tool", "tool_call_id": "1", "content": RESULT},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    prompts = script(CALLING)

    body = {"messages": messages, "tools": tools}
    served = harmony_server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]
    in_python = dataclasses.asdict(harmony_llm.chat(messages, SamplingParams(max_tokens=99), tools=tools)[0].outputs[0])

    (tmp_path / "in.jsonl").write_text(json.dumps(body))
    monkeypatch.setattr("jax_moe.engine.engine.Engine", lambda *args, **options: harmony_llm._engine)
    assert (
        main(["generate", f"--model={harmony_llm._engine.tokenizer.folder}", f"--input={tmp_path}/in.jsonl", "--json"])
        == 0
    )
    printed = json.loads(capsys.readouterr().out)

    assert prompts[0] == prompts[1] == prompts[2]
    assert library.decode(prompts[0]).endswith(
        "<|start|>assistant<|channel|>final<|message|>D<|end|><|start|>developer<|message|># Instructions\n\nE<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>F<|end|>"
        f"<|start|>assistant to=functions.weather<|channel|>commentary <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
        "<|start|>assistant to=functions.clock<|channel|>commentary <|constrain|>json<|message|>{}<|call|>"
        "<|start|>functions.clock to=assistant<|channel|>commentary<|message|>noon<|end|>"
        f"<|start|>functions.weather to=assistant<|channel|>commentary<|message|>{RESULT}<|end|><|start|>assistant"
    )
    for message in (served, in_python, printed):
        assert (message["content"], message["reasoning"]) == (None, "Ask the tool.")
        assert [each["function"] for each in message["tool_calls"]] == [{"name": "weather", "arguments": ARGUMENTS}]
    assert in_python["text"] == printed["text"] == ""


def test_an_answer_is_continued(harmony_llm, script, library):
    prompts = script(" blue.<|return|>")
    messages = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "It is"}]
    assert harmony_llm.chat(messages, continue_final_message=True)[0].outputs[0].content == " blue."
    assert library.decode(prompts[0]).endswith("Sky?<|end|><|start|>assistant<|channel|>final<|message|>It is")


def test_a_variable_that_harmony_lacks_is_refused_by_its_field(harmony_server):
    body = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"enable_thinking": False}}
    status, reply = harmony_server.send("/v1/chat/completions", body)
    assert (status, reply["error"]["param"]) == (400, "chat_template_kwargs")
    assert "'enable_thinking'" in reply["error"]["message"]
