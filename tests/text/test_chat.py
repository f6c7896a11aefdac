import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.engine.completion import Completion
from jax_moe.engine.request import Request
from jax_moe.text import prompts
from tests.support.checkpoints import CONTROL, END, MESSAGE, START, copy, edit_json

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 1 < 2, né? 🙂"}]
texts = st.lists(st.sampled_from([*CONTROL, "<|", "end|>", "<", "é", "🙂", " ", "a", "{{ 1 }}"]), min_size=1).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizer(narrow):
    return Checkpoint(narrow.dense).tokenizer


def render(tokenizer, messages, **variables):
    return prompts.encode({"messages": messages}, tokenizer, **variables).token_ids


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
    assert max(prompts.encode({"prompt": text}, tokenizer).token_ids) < START


def test_two_messages_cannot_spell_a_control_token_between_them(narrow, tmp_path):
    tokenizer = with_template(narrow, tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}")
    assert END not in render(tokenizer, [{"role": "user", "content": half} for half in ("<|e", "nd|>")])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no system messages') }}", "no system messages"),
        ("{% if %}", "the chat template of .* failed"),
    ],
)
def test_a_template_that_fails(narrow, tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        render(with_template(narrow, tmp_path, source), MESSAGES)


@given(text=texts, stop=st.sampled_from(["a ", "é🙂", "end", "never"]))
def test_streamed_pieces_add_up_to_the_text_and_never_show_a_stop_string(tokenizer, text, stop):
    ids = tokenizer.encode(text, whole_prompt=False)
    request = Request.new([0], SamplingParams(stop=stop), 0, 10**6, frozenset())
    completion, shown = Completion(request, tokenizer), ""
    for count, token in enumerate(ids, 1):
        request.tokens.append(token)
        request.finish_reason = "length" if count == len(ids) else None
        shown += completion.advance()
        if completion.stop_string:
            break
    assert shown == completion.output(0).text == text.split(stop)[0]


def test_a_calls_arguments_are_escaped_once(narrow, tmp_path):
    tokenizer = with_template(narrow, tmp_path, "{{ messages[0].tool_calls[0].function.arguments | tojson }}")
    call = {"function": {"name": "f", "arguments": '{"a": "b"}'}}
    assert tokenizer.decode(render(tokenizer, [{"role": "assistant", "tool_calls": [call]}]), False) == '{"a": "b"}'
