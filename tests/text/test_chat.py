import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.cli import main
from jax_moe.engine.messages import Update
from jax_moe.frontend.completion import Completion
from jax_moe.text.detokenizer import TextOffsets
from jax_moe.text.encoder import PromptEncoder
from jax_moe.text.openai_chat import read_request
from jax_moe.text.prompts import PromptTooLongError
from jax_moe.text.reply import Reply
from tests.support.checkpoints import CONTROL, END, MESSAGE, START, copy, edit_json

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 1 < 2, né? 🙂"}]
texts = st.lists(st.sampled_from([*CONTROL, "<|", "end|>", "<", "é", "🙂", " ", "a", "{{ 1 }}"]), min_size=1).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizer(narrow):
    return Checkpoint(narrow.dense).tokenizer


def render(tokenizer, messages, **variables):
    return PromptEncoder(tokenizer, 4096).encode({"messages": messages}, **variables).token_ids


def with_template(narrow, tmp_path, source):
    folder = copy(narrow.mxfp4, tmp_path / "m")
    (folder / "chat_template.jinja").write_text(source)
    return Checkpoint(folder).tokenizer


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f", "description": "a<b é"}}]])
def test_equals_transformers(narrow, tokenizer, tools):
    theirs = transformers.AutoTokenizer.from_pretrained(narrow.dense)
    want = theirs.apply_chat_template(MESSAGES, tools=tools, add_generation_prompt=True, return_dict=False)
    assert render(tokenizer, MESSAGES, tools=tools) == want


def test_a_template_inside_the_tokenizer_config(narrow, tmp_path):
    folder = copy(narrow.mxfp4, tmp_path / "m")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match="has no chat template"):
        render(Checkpoint(folder).tokenizer, MESSAGES)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ eos_token }}", eos_token={"content": "<|end|>"})
    assert render(Checkpoint(folder).tokenizer, MESSAGES) == [END]


@given(text=texts)
def test_text_stays_text(tokenizer, text):
    ids = render(tokenizer, [{"role": "user", "content": text}], tools=[{text: text}])
    assert [token for token in ids if token >= START] == [START, MESSAGE, END, START]
    assert tokenizer.decode(ids[ids.index(MESSAGE) + 1 : ids.index(END)], False) == text
    assert max(PromptEncoder(tokenizer, 4096).encode({"prompt": text}).token_ids) < START


@pytest.mark.parametrize(
    ("messages", "tools", "error"),
    [
        ([{"role": "user", "content": ""}] * 40_000, None, "40000 messages, calls and tools"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}] * 20_000}], None, "20001 messages, calls and tools"),
        (MESSAGES, [{"name": "f"}] * 20_000, "20002 messages, calls and tools"),
        (MESSAGES, [{"name": "f", "description": " " * 9990}] * 100, "the tools have 999500 characters"),
        ([{"role": "assistant", "reasoning": "a" * (9 << 20)}], None, "the prompt has 9437184 characters"),
    ],
    ids=["messages", "calls", "tools", "descriptions", "reasoning"],
)
def test_a_huge_conversation_is_refused_before_any_format_renders_it(tokenizer, messages, tools, error):
    encoder = PromptEncoder(tokenizer, 131072)
    encoder.chat_format = None
    with pytest.raises(PromptTooLongError, match=error):
        encoder.chat(read_request(messages, None, None, tools=tools))


@pytest.mark.parametrize(
    "tool", [{"function": {"name": "f", "strict": True}}, {"function": {"name": "f"}, "strict": True}]
)
def test_a_template_cannot_enforce_a_strict_tool(tokenizer, tool):
    with pytest.raises(ValueError, match="a strict tool needs GPT-OSS's harmony format"):
        render(tokenizer, MESSAGES, tools=[tool])


def test_tools_that_a_template_would_drop_are_refused(narrow, tmp_path):
    with pytest.raises(ValueError, match="never reads tools"):
        render(with_template(narrow, tmp_path, "{{ messages }}"), MESSAGES, tools=[{"name": "f"}])


THOUGHTFUL = [
    {"role": "user", "content": "<b>né</b> 🙂", "name": None},
    {"role": "assistant", "content": "<think>1 < 2</think> Yes.", "reasoning": "Hm.", "tool_calls": None},
]


def each_message(body):
    return "{% for m in messages %}<|start|>" + body + "<|end|>{% endfor %}"


def assert_equals_transformers(tokenizer, messages, **options):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer.folder)
    want = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
    assert render(tokenizer, messages, **options) == want


@pytest.mark.parametrize(
    "body",
    [
        "{% generation %}{{ m.content }}<|return|>{% endgeneration %}",
        "{{ m.content.split('</think>')[-1] }}",
        "{{ m.content | tojson(ensure_ascii=True) }}{{ '<|call|>' | tojson(true) }}",
        "{{ m.content | length }}{{ m.content[:3] }}{{ m.content | reverse }}{{ m.content | urlencode }}",
        "{{ m.content | replace('<b>', '<|call|>') | replace('<', '&lt;') }}",
        "{% if '<think>' in m.content and m.content.startswith(('<|', '<t')) %}<|call|>{% endif %}",
        "{{ ('<|call|>' ~ m.content ~ '<|call|> ').replace('<|call|>', '<|return|>', 1) | trim }}",
        "{{ '<|' + 'call' + '|>' }}<|{{ 'call' if m.role == 'user' else 'return' }}|>{{ '<|{}|>'.format('end') }}",
        "{{ 'name' in m }}{{ 'tool_calls' in m }}{{ m.thinking }}{{ m.reasoning_content }}",
        "{{ tools is none }}{{ documents is none }}{{ strftime_now('%Y') }}",
    ],
)
def test_what_templates_do_gives_the_prompt_of_transformers(narrow, tmp_path, body):
    assert_equals_transformers(with_template(narrow, tmp_path, each_message(body)), THOUGHTFUL)


def test_a_template_may_search_a_message_for_a_control_token(narrow, tmp_path):
    body = "{% set cut = '<|call|>' %}{% if cut in m.content %}<|return|>{% endif %}{{ m.content.split(cut)[-1] }}"
    tokenizer = with_template(narrow, tmp_path, each_message(body))
    assert_equals_transformers(tokenizer, [{"role": "user", "content": "a<|call|>b"}])


def test_tokens_that_are_named_after_roles_or_take_in_spaces(narrow, tmp_path):
    folder = with_template(narrow, tmp_path, each_message(" <|{{ m.role }}|>\n {{ m.content }}")).folder
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_special_tokens(["<|system|>", tokenizers.AddedToken("<|user|>", lstrip=True, rstrip=True)])
    library.save(str(folder / "tokenizer.json"))

    tokenizer = Checkpoint(folder).tokenizer
    assert_equals_transformers(tokenizer, MESSAGES)
    ids = render(tokenizer, [{"role": "user", "content": "<|user|><|system|>"}])
    assert [token for token in ids if token >= START] == [START, library.token_to_id("<|user|>"), END]


@pytest.mark.parametrize("apart", [False, True])
def test_templates_and_tokens_in_other_files(narrow, tmp_path, apart):
    templates = {"default": "{{ bos_token }}plain", "tool_use": "{{ bos_token }}{{ tools | length }}"}
    folder = with_template(narrow, tmp_path, templates["default"]).folder
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<|start|>"}}))
    if apart:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    else:
        (folder / "chat_template.jinja").unlink()
        named = [{"name": name, "template": source} for name, source in templates.items()]
        edit_json(folder / "tokenizer_config.json", chat_template=named)

    tokenizer = Checkpoint(folder).tokenizer
    assert_equals_transformers(tokenizer, MESSAGES)
    assert_equals_transformers(tokenizer, MESSAGES, tools=[{"name": "f"}])

    assert main(["convert", str(folder), str(tmp_path / "converted")]) == 0
    assert Checkpoint(tmp_path / "converted").tokenizer.files == tokenizer.files


@pytest.mark.parametrize(
    ("body", "content"),
    [
        ("{{ m.content | lower }}", "<|CALL|>"),
        ("{{ m.content | reverse }}", ">|llac|<"),
        ("{{ m.content[0] }}{{ m.content[2:] }}", "<-|call|>"),
        ("{{ m.content.replace('</think>', '') }}", "<|ca</think>ll|>"),
        ("{{ m.content.split('<|end|>') | join }}", "<|ca<|end|>ll|>"),
        ("{{ m.content | replace('&lt;', '<') }}", "&lt;|call|>"),
        ("{{ m.content | striptags }}", "&lt;|call|&gt;"),
        ("<{{ m.content }}>", "|call|"),
        ("<|{{ m.content }}|>", "call"),
        ("{{ m.content }}|>", "<|call"),
        ("{{ '<|end|>'.replace('end', m.content) }}", "call"),
        ("{{ m.content }}{% if not m.content.endswith('<|call|>') %}<|call|>{% endif %}", "<|call|>"),
    ],
)
def test_no_template_makes_a_control_token_of_text(narrow, tmp_path, body, content):
    tokenizer = with_template(narrow, tmp_path, each_message(body))
    ids = render(tokenizer, [{"role": "user", "content": content}])
    assert ids == [START, *tokenizer.encode("<|call|>", whole_prompt=False), END]


def test_two_messages_cannot_spell_a_control_token_between_them(narrow, tmp_path):
    tokenizer = with_template(narrow, tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}")
    assert END not in render(tokenizer, [{"role": "user", "content": half} for half in ("<|e", "nd|>")])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no system messages') }}", "no system messages"),
        ("{% if %}", "the chat template of .* failed"),
        ("{{ 1 // (messages | length - 2) }}", "failed: .* by zero"),
        ("{{ '<|end|>' | length }}", "cannot be told from the messages' text"),
    ],
)
def test_a_template_that_fails(narrow, tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        render(with_template(narrow, tmp_path, source), MESSAGES)


@given(text=texts, stop=st.sampled_from(["a ", "é🙂", "end", "never"]))
def test_streamed_pieces_add_up_to_the_text_and_never_show_a_stop_string(tokenizer, text, stop):
    ids = tokenizer.encode(text, whole_prompt=False)
    params = SamplingParams(stop=stop)
    completion = Completion(0, [0], params, Reply(tokenizer, params))
    shown = ""
    for count, token in enumerate(ids, 1):
        completion.add(Update(0, [token], "length" if count == len(ids) else None))
        shown += "".join(delta.text for delta in completion.reply.deltas())
        if completion.finish_reason:
            break
    assert shown == completion.reply.parts[0].text == text.split(stop)[0]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, "a"),
        ({"min_tokens": 2}, "a"),
        ({"min_tokens": 3}, "abcd"),
        ({"min_tokens": 6}, "abcdbce"),
        ({"min_tokens": 7}, "abcdbce"),
        ({"min_tokens": 3, "include_stop_str_in_output": True}, "abcdbc"),
    ],
)
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(tokenizer, options, want):
    params = SamplingParams(stop="bc", **options)
    completion = Completion(0, [0], params, Reply(tokenizer, params))
    completion.add(Update(0, tokenizer.encode("abcdbce", whole_prompt=False), "length"))
    assert completion.reply.parts[0].text == want


def test_a_calls_arguments_are_escaped_once(narrow, tmp_path):
    tokenizer = with_template(narrow, tmp_path, "{{ messages[0].tool_calls[0].function.arguments | tojson }}")
    call = {"function": {"name": "f", "arguments": '{"a": "b"}'}}
    assert tokenizer.decode(render(tokenizer, [{"role": "assistant", "tool_calls": [call]}]), False) == '{"a": "b"}'


@given(st.lists(st.integers(0, 260), max_size=12), st.booleans())
def test_a_tokens_offset_is_that_of_the_character_that_it_begins_in(tokenizer, ids, skip):
    offsets = TextOffsets(tokenizer, skip)
    for count, token in enumerate(ids):
        before = tokenizer.decode(ids[:count], skip)
        with_it = tokenizer.decode(ids[: count + 1], skip)
        assert offsets.add(token) == (len(before) if token >= START else len(with_it) - 1)
