"""GPT-OSS's chat format with its real vocabulary. No trained GPT-OSS runs here, so the model's tokens are scripted."""

import json
import re
import sys

import openai_harmony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_moe import SamplingParams, StructuredOutputsParams
from jax_moe.cli import main
from jax_moe.text.chat import AnswerFormat, ChatRequest, Message
from jax_moe.text.harmony import HarmonyFormat, HarmonyReply
from jax_moe.text.openai_chat import read_messages, read_tools
from tests.support.harmony import ANSWER, ARGUMENTS, CALLING, THOUGHT, WEATHER, expected, lend_to_the_command

NEXT = "<|end|><|start|>assistant"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"


@pytest.fixture(scope="module")
def engine(harmony_llm):
    return harmony_llm._engine


@pytest.fixture(scope="module")
def render(engine):
    harmony = HarmonyFormat(engine.tokenizer)
    return lambda messages, tools=None: harmony.render(ChatRequest(read_messages(messages), read_tools(tools)))


@pytest.fixture
def generate(engine, script, monkeypatch, capsys):
    lend_to_the_command(monkeypatch, engine)

    def run(*args):
        assert main(["generate", "--model", str(engine.tokenizer.folder), *map(str, args)]) == 0
        return capsys.readouterr()

    return run


def test_on_a_terminal_the_reasoning_is_apart_from_the_answer(generate, script, monkeypatch):
    script(ANSWER)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out, err = generate("Weather?")
    assert out == "Clear ☀️ skies. Done.\n" and "It is clear. Done.\n" in err


def test_a_file_gets_the_answers_alone(generate, script, tmp_path):
    script(ANSWER, PREAMBLE + ANSWER, CALLING, ANSWER)
    chat = {"messages": [{"role": "user", "content": "Weather?"}]}
    lines = [chat, chat, chat | {"tools": [WEATHER]}, chat | {"max_tokens": 5}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    out, err = generate("--input", tmp_path / "in.jsonl")
    replies = ["Clear ☀️ skies. Done.", "One moment.\nClear ☀️ skies. Done.", f"weather({ARGUMENTS})", ""]
    assert out == "".join(f"--- {number} ---\n{reply}\n" for number, reply in enumerate(replies, 1))
    assert "Reply 4 ran out of tokens before its answer" in err


@pytest.mark.parametrize(
    ("reply", "options", "want"),
    [(ANSWER, {}, "Clear ☀️ skies. Done."), (ANSWER, {"stop": " Done"}, "Clear ☀️ skies."), (CALLING, {}, "")],
)
def test_the_text_of_a_reply_is_its_answer(harmony_llm, script, reply, options, want):
    script(reply)
    params = SamplingParams(max_tokens=99, **options)
    (result,) = harmony_llm.chat([{"role": "user", "content": "Weather?"}], params, tools=[WEATHER])
    assert result.outputs[0].text == want and result.outputs[0].reasoning


def parts_of(engine, ids, is_cut_off=False, has_tools=True):
    reply = HarmonyReply(engine.tokenizer, SamplingParams(), has_tools=has_tools)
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
        ('{"url": "/bus?from=Ely&to=York"}', [("content", '{"url": "/bus?from=Ely&to=York"}')]),
        ("Use move(to=home).", [("content", "Use move(to=home).")]),
        ("<|channel|>final Set to=functions.f first.", [("content", "Set to=functions.f first.")]),
        (f"<|channel|>??{NEXT}<|channel|>final<|message|>4", [("content", "4")]),
        (f"<|channel|>Some words.{NEXT}<|channel|>final<|message|>4", [("content", "4")]),
        (f"<|channel|>notes<|message|>Hm.{NEXT} to=functions.f<|channel|>commentary<|message|>{{}}", [("f", "{}")]),
        ("<|channel|>commentary to=functions.f<|message|><|call|>", [("f", "{}")]),
        ("<|channel|>commentary to=functions.f<|call|>", [("f", "{}")]),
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


@pytest.mark.parametrize(
    "header", [" to=functions.x<|channel|>commentary json", "<|channel|>commentary to=functions.x <|constrain|>json"]
)
def test_a_calls_header_that_is_cut_off_anywhere_is_no_content(engine, library, header):
    thought = library.encode(THOUGHT, allowed_special="all")
    ids = library.encode(header, allowed_special="all")
    for count in range(len(ids) + 1):
        assert parts_of(engine, ids[:count], is_cut_off=True) == []
        assert parts_of(engine, thought + ids[:count], is_cut_off=True) == [("reasoning", "Ask the tool.")]


def test_under_a_format_a_preamble_is_no_part_of_the_answer(engine, library):
    request = ChatRequest([Message("user")], answer_format=AnswerFormat(StructuredOutputsParams(regex="[0-9]")))
    reply = HarmonyFormat(engine.tokenizer).parser(request, SamplingParams())
    reply.extend(0, library.encode(f"{PREAMBLE}<|channel|>final<|message|>4", allowed_special="all"))
    assert [(part.kind, part.text) for part in reply.parts] == [("reasoning", "One moment."), ("content", "4")]


def test_without_tools_a_reply_has_no_call(engine, library):
    ids = library.encode("<|channel|>analysis to=browser.search code<|message|>{}<|call|>", allowed_special="all")
    assert parts_of(engine, ids, has_tools=False) == [("reasoning", "{}")]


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
        ({"role": "user"}, {"name": "f", "parameters": {"default": [[]] * 999}}, "a word of more than"),
        ({"role": "user"}, {"name": "f", "description": "\n" * 300_000}, "characters once written out"),
        ({"role": "user"}, {"name": "f", "description": "\ud800"}, "lone surrogate"),
        ({"role": "user"}, {"name": "f", "input_schema": {"type": "object"}}, "as an object, under parameters"),
        ({"role": "user"}, {"name": "f", "parameters": "{}"}, "parameters must be an object"),
        ({"role": "user"}, {"name": "f", "strict": "true"}, "strict must be true or false"),
        ({"role": "tool", "tool_call_id": "x"}, {"name": "f"}, "no earlier tool call has the id 'x'"),
    ],
)
def test_what_cannot_be_rendered(render, message, tool, error):
    with pytest.raises(ValueError, match=error):
        render([message | {"content": "a"}], [tool])


@pytest.mark.parametrize("empty", [{"content": ""}, {"content": None}, {"reasoning": "Hm."}], ids=str)
def test_a_turn_without_an_answer_is_left_out(render, empty):
    first, second = ({"role": "user", "content": text} for text in "ab")
    empty = {"role": "assistant"} | empty
    assert render([first, empty, second, empty]) == render([first, second])

    call = {"role": "assistant", "reasoning": "Ask.", "tool_calls": [{"function": {"name": "f"}}]}
    result = {"role": "tool", "content": "c"}
    assert render([first, call, result, empty]) == render([first, call, result])


def test_reasoning_that_is_sent_apart_from_its_call_is_kept(render):
    question = {"role": "user", "content": "a"}
    thought = {"role": "assistant", "reasoning": "Ask."}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    assert render([question, thought, call]) == render([question, thought | call]) != render([question, call])


def test_results_without_ids_go_by_name_and_then_by_order(render, library):
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "fgfh"]}
    results = [{"role": "tool", "content": "", "name": name} for name in ("f", None, "h", "g")]
    assert re.findall(r"functions\.(\w) to=assistant", library.decode(render([calls, *results]))) == list("fghf")


long_texts = st.lists(st.sampled_from([" " * 70, "é" * 70, "\n", "\r\n", '"', "\\", "<|end|>"]), max_size=6).map(
    "".join
)


@given(long_texts, long_texts, long_texts)
def test_long_texts_are_rendered_as_the_library_renders_them(render, library, description, name, text):
    described = {"type": "string", "title": text, "description": text, "default": text, "examples": [text]}
    properties = {name: described, "choice": {"type": "string", "enum": [text, name]}}
    parameters = {"type": "object", "properties": properties, "required": [name]}
    tool = openai_harmony.ToolDescription.new("f", description, parameters)
    developer = openai_harmony.DeveloperContent().with_instructions(text).with_function_tools([tool])
    want = library.render(openai_harmony.Message.from_role_and_content("developer", developer))

    tool = {"name": "f", "description": description, "parameters": parameters}
    assert render([{"role": "system", "content": text}], [tool])[-len(want) - 2 : -2] == want


def test_the_library_holds_the_gil_for_no_long_text_and_no_long_conversation(render, monkeypatch):
    """Its work shows in the tokens that it returns."""
    counts = []
    for name in ("render", "render_conversation", "render_conversation_for_completion"):
        method = getattr(openai_harmony.HarmonyEncoding, name)

        def counted(*args, method=method):
            counts.append(len(ids := method(*args)))
            return ids

        monkeypatch.setattr(openai_harmony.HarmonyEncoding, name, counted)

    text = "é" * 9990
    parameters = {"properties": {text: {"description": text, "default": text}, "b": {"enum": [text]}}}
    render([{"role": "user", "content": ""}] * 2000, [{"name": "f", "description": text, "parameters": parameters}])
    assert 0 < sum(counts) < 1000


def test_a_variable_that_harmony_lacks_is_refused(harmony_llm):
    with pytest.raises(ValueError, match="has 'reasoning_efort', which harmony lacks"):
        harmony_llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs={"reasoning_efort": "high"})


keys = st.sampled_from(["type", "properties", "items", "oneOf", "enum", "default", "description", "required", "title"])
schemas = st.recursive(
    st.sampled_from(["object", "array", "string", "<|call|>", None, 1, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
)


@given(st.dictionaries(keys, schemas))
def test_any_schema_renders_as_text(render, schema):
    ids = render([{"role": "user", "content": "a"}], [{"name": "f", "description": "<|end|>", "parameters": schema}])
    assert [token for token in ids if token >= 199998] == [200006, 200008, 200007] * 3 + [200006]


@pytest.mark.parametrize("run", [1, 2, 5, 1000])
def test_tokens_that_come_together_are_read_as_they_are_one_by_one(engine, library, run):
    ids = library.encode(ANSWER, allowed_special="all")
    singly, together = (HarmonyReply(engine.tokenizer, SamplingParams(), has_tools=True) for _ in range(2))
    streamed = []
    for position, token in enumerate(ids):
        singly.add(position, token)
        if position % run == 0:
            together.extend(position, ids[position : position + run])
            streamed += together.deltas()

    singly.close(is_cut_off=False)
    together.close(is_cut_off=False)
    assert together.parts == singly.parts
    assert "".join(delta.text for delta in streamed + together.deltas()) == "".join(part.text for part in singly.parts)
