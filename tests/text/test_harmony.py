"""GPT-OSS's chat format with its real vocabulary. No trained GPT-OSS runs here, so the model's tokens are scripted."""

import json
import re
import sys
from datetime import date

import openai
import openai_harmony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import TypeAdapter

from jax_moe import LLM, SamplingParams
from jax_moe.cli import main
from jax_moe.engine import multi_rank
from jax_moe.text.chat import ChatRequest, read_messages, read_tools
from jax_moe.text.harmony import HarmonyFormat, HarmonyReply
from tests.support.checkpoints import write_gpt_oss
from tests.support.servers import o200k, running, write_harmony_tokenizer

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ARGUMENTS, RESULT = '{"city": "Zürich"}', '{"sky": "\\"clear\\""}'
THOUGHT = "<|channel|>analysis<|message|>Ask the tool.<|end|><|start|>assistant"
CALLING = f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
ANSWER = "<|channel|>analysis<|message|>It is clear. Done.<|end|><|start|>assistant<|channel|>final<|message|>"
ANSWER += "Clear ☀️ skies. Done.<|return|>"
SYSTEM = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n"
    "Current date: {date}\n\nReasoning: {effort}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
AFTER_THE_CALL = (
    "\nCalls to these tools must go to the commentary channel: 'functions'.<|end|>"
    "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\nnamespace functions {\n\n"
    "type weather = (_: {\ncity?: string,\n}) => any;\n\n} // namespace functions<|end|>"
    f"<|start|>user<|message|>Weather?<|end|><|start|>assistant{THOUGHT}"
    f" to=functions.weather<|channel|>commentary <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    f"<|start|>functions.weather to=assistant<|channel|>commentary<|message|>{RESULT}<|end|><|start|>assistant"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The oracle, on OpenAI's own file."""
    folder = tmp_path_factory.mktemp("o200k")
    (folder / "o200k_base.tiktoken").write_bytes(o200k())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return openai_harmony.load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    # Its generation config lacks <|call|>, as old copies do.
    folder = write_gpt_oss(
        tmp_path_factory.mktemp("harmony"), **sizes, vocab_size=201088, num_hidden_layers=1, eos_token_id=200002
    ).dense
    write_harmony_tokenizer(folder, o200k())
    return LLM(folder, max_model_len=512, max_num_seqs=1, max_num_batched_tokens=128)._engine


@pytest.fixture(scope="module")
def render(engine):
    harmony = HarmonyFormat(engine.tokenizer)
    return lambda messages, tools=None: harmony.render(ChatRequest(read_messages(messages), read_tools(tools)))


@pytest.fixture(scope="module")
def server(engine):
    with running(engine) as remote:
        yield remote


@pytest.fixture
def script(engine, library, monkeypatch):
    """`script(text)` makes the model say that. It returns a list that gets each prompt."""
    accept = engine.scheduler.accept

    def say(text):
        ids, prompts = library.encode(text + "<|end|>Never said.", allowed_special="all"), []

        def scripted(request, token_ids, max_tokens):
            said = len(request.tokens) - request.prompt_length
            if not said:
                prompts.append(list(request.tokens))
            return accept(request, ids[said : said + len(token_ids)], max_tokens)

        monkeypatch.setattr(engine.scheduler, "accept", scripted)
        return prompts

    return say


def expected(library, rest, effort="medium"):
    return library.encode(SYSTEM.format(date=date.today(), effort=effort) + rest, allowed_special="all")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_chat_completions(server, script, library, stream):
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
                server.send("/v1/chat/completions", options)[1]
            ).choices[0]
        state = ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(**options, stream=True):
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
def test_a_tool_round_trip_in_responses(server, script, library, stream):
    items = [{"role": "user", "content": "Weather?"}]
    options = {"model": "m", "input": items, "instructions": "Be brief.", "tools": [{"type": "function", **WEATHER}]}
    options["reasoning"] = {"effort": "low"}

    def ask():
        if not stream:
            return openai.types.responses.Response.model_validate(server.client.responses.create(**options).to_dict())
        for line in re.findall(
            "^data: (.*)", server.send("/v1/responses", json.loads(json.dumps(options)) | {"stream": True})[1], re.M
        ):
            TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json(line)
        with server.client.responses.stream(**options) as events:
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


def test_a_stop_string_cuts_only_the_final_content(server, script):
    script(ANSWER)
    messages = [{"role": "user", "content": "Weather?"}]
    (choice,) = server.client.chat.completions.create(model="m", messages=messages, stop=" Done").choices
    assert (choice.message.reasoning, choice.message.content) == ("It is clear. Done.", "Clear ☀️ skies.")


def test_a_reply_cut_off_anywhere_is_the_text_so_far(server, script, library):
    script(ANSWER)
    for count in range(1, len(library.encode(ANSWER, allowed_special="all"))):
        body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": count}
        message = server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]
        assert "It is clear. Done.".startswith(message.get("reasoning", ""))
        assert "Clear ☀️ skies. Done.".startswith(message["content"].rstrip("\ufffd"))
    assert message["content"] == "Clear ☀️ skies. Done."


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_count_the_characters_of_the_text(server, script, stream):
    script("<|start|> 🦩 dann<|return|>")
    options = {"model": "m", "prompt": "Ein 🦩 fliegt 龘 heute", "echo": True, "logprobs": 0, "stream": stream}
    result = server.client.completions.create(**options)
    choices = [chunk.choices[0] for chunk in result] if stream else result.choices

    text = "".join(choice.text for choice in choices)
    offsets = {}
    for choice in choices:
        offsets.update(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert text == "Ein 🦩 fliegt 龘 heute 🦩 dann"
    assert [offsets[token] for token in (" heute", "<|start|>", " dann", "<|return|>")] == [14, 20, 22, len(text)]


def test_on_a_terminal_the_reasoning_is_apart_from_the_answer(engine, script, monkeypatch, capsys):
    script(ANSWER)
    monkeypatch.setattr(multi_rank, "engine_for", lambda *args, **options: engine)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["generate", "--model", str(engine.tokenizer.folder), "Weather?"]) == 0
    out, err = capsys.readouterr()
    assert out == "Clear ☀️ skies. Done.\n" and "It is clear. Done.\n" in err


def parts_of(engine, ids, is_cut_off=False):
    reply = HarmonyReply(engine.tokenizer, SamplingParams(), has_tools=True)
    for position, token in enumerate(ids):
        reply.add(position, token)
    reply.close(is_cut_off)
    return [(part.name or part.kind, part.text) for part in reply.parts]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{}", [("f", "{}")]),
        (" to=functions.a-b<|constrain|>json<|channel|>commentary<|message|>{}", [("a-b", "{}")]),
        ("<|channel|>analysis to=functions.f code<|message|>{}", [("f", "{}")]),
        ("<|channel|>final The answer is 4.", [("content", "The answer is 4.")]),
        ("Hello there.", [("content", "Hello there.")]),
        ("<|channel|>analysis<|message|>a<|channel|>final<|message|>b", [("reasoning", "a"), ("content", "b")]),
        ("<|message|>a<|message|>b<|end|><|end|><|start|><|start|>", [("content", "ab")]),
        ("<|channel|>commentary<|message|>One moment.<|end|>", [("content", "One moment.")]),
    ],
)
def test_replies_that_are_not_quite_right(engine, library, text, want):
    assert parts_of(engine, library.encode(text, allowed_special="all")) == want


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", [("reasoning", "a")]),
        ("<|channel|>commentary to=functions.f <|constrain|>json", []),
    ],
)
def test_replies_that_are_cut_off(engine, library, text, want):
    assert parts_of(engine, library.encode(text, allowed_special="all"), is_cut_off=True) == want


texts = st.text(max_size=30) | st.sampled_from(["<|start|>", "<|call|><|end|>", " to=functions.f", "\n\n", "\\1"])


@given(st.lists(st.tuples(st.sampled_from(["analysis", "commentary", "final"]), texts), min_size=1, max_size=3))
def test_good_replies_read_as_the_library_reads_them(engine, library, said):
    ids = []
    for channel, text in said:
        ids += library.render(openai_harmony.Message.from_role_and_content("assistant", text).with_channel(channel))
    theirs = library.parse_messages_from_completion_tokens(ids[2:], openai_harmony.Role.ASSISTANT)
    want = [("reasoning" if each.channel == "analysis" else "content", each.content[0].text) for each in theirs]
    assert parts_of(engine, ids[2:]) == want


@settings(max_examples=300)
@given(st.lists(st.integers(199998, 200020) | st.integers(0, 201087) | st.sampled_from([316, 28, 17196, 35644])))
def test_any_tokens_are_a_reply(engine, ids):
    assert not any("<|message|>" in text or "<|channel|>" in text for _, text in parts_of(engine, ids))


@given(texts)
def test_a_message_stays_text(render, library, text):
    want = expected(library, "<|end|><|start|>user<|message|>") + library.encode(text, disallowed_special=())
    assert render([{"role": "user", "content": text}]) == [*want, 200007, 200006, 173781]


def test_later_system_messages_are_kept_and_old_reasoning_is_not(render, library):
    said = [("system", "A"), ("system", "B"), ("user", "C"), ("assistant", "D"), ("system", "E"), ("user", "F")]
    got = render([{"role": role, "content": text, "reasoning": "Old."} for role, text in said])
    assert got == expected(
        library,
        "<|end|><|start|>developer<|message|># Instructions\n\nA\n\nB<|end|><|start|>user<|message|>C<|end|>"
        "<|start|>assistant<|channel|>final<|message|>D<|end|><|start|>developer<|message|># Instructions\n\nE<|end|>"
        "<|start|>user<|message|>F<|end|><|start|>assistant",
    )


@pytest.mark.parametrize(
    ("message", "tool", "error"),
    [
        ({"role": "user", "name": "a to=functions.f"}, {"name": "f"}, "a user's name must be"),
        ({"role": "user"}, {"name": "f<|call|>"}, "a tool's name must be"),
        ({"role": "user"}, {"name": "f", "description": "a" * 20_000}, "a word of more than"),
        ({"role": "tool", "tool_call_id": "x"}, {"name": "f"}, "no earlier tool call has the id 'x'"),
    ],
)
def test_what_cannot_be_rendered(render, message, tool, error):
    with pytest.raises(ValueError, match=error):
        render([message | {"content": "a"}], [tool])


keys = st.sampled_from(["type", "properties", "items", "oneOf", "enum", "default", "description", "required", "title"])
schemas = st.recursive(
    st.sampled_from(["object", "array", "string", "<|call|>", None, 1, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
)


@given(st.dictionaries(keys, schemas))
def test_any_schema_renders_as_text(render, schema):
    ids = render([{"role": "user", "content": "a"}], [{"name": "f", "description": "<|end|>", "parameters": schema}])
    assert [token for token in ids if token >= 199998] == [200006, 200008, 200007] * 3 + [200006]
