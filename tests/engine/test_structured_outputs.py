"""Grammars in the engine. The model has a token for each byte, and by itself says only noise."""

import json
import re
import threading

import jsonschema
import pytest

from jax_moe import SamplingParams, StructuredOutputsParams
from jax_moe.engine import sizing
from jax_moe.engine.messages import NewRequest
from jax_moe.frontend import offline
from jax_moe.text.encoder import Prompt
from jax_moe.text.grammar.trial import Trials
from tests.support.checkpoints import RETURN, SMALL, logits_of
from tests.support.engines import GREEDY, PAGE_BYTES, PROMPTS, WINDOW_BYTES, drain, engine_of, like, run
from tests.support.servers import sent

DIGITS = "[0-9]{12}"
POINT = {"type": "array", "items": {"enum": ["x", 1, None]}, "minItems": 2, "maxItems": 3}
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(5000)}}
COMPACT = {"x-guidance": {"whitespace_flexible": False}}


def under(seed=0, temperature=1.0, **structured):
    structured_outputs = StructuredOutputsParams(**structured)
    return SamplingParams(max_tokens=None, seed=seed, temperature=temperature, structured_outputs=structured_outputs)


@pytest.fixture(scope="module")
def engine(narrow_model):
    """With few pages, and with multi-step decoding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sizing.DEFAULTS, "cpu", sizing.DEFAULTS["cpu"]._replace(multi_step=3))
        return engine_of(
            narrow_model, **SMALL, kv_cache_bytes=WINDOW_BYTES + 9 * PAGE_BYTES, enable_prefix_caching=False
        )


def text_of(engine, update):
    assert update.finish_reason == "stop" and update.token_ids[-1] == RETURN
    return engine.tokenizer.decode(update.token_ids[:-1], skip_special_tokens=False)


def test_greedy_takes_the_likeliest_token_that_is_allowed(narrow, engine):
    digits = engine.tokenizer.encode("0123456789", whole_prompt=False)
    want = []
    for _ in range(12):
        want.append(digits[logits_of(narrow.oracle, [PROMPTS[1] + want])[0, -1, digits].argmax()])

    (update,) = run(engine, [PROMPTS[1]], under(temperature=0, regex=DIGITS))
    assert update.token_ids == [*want, RETURN]


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"regex": r"a/\d\n"}, r"a/[0-9]\n"),
        ({"regex": ""}, ""),
        ({"choice": ["yes", 'é"😀', "\x7f\\"]}, 'yes|é"😀|\x7f\\\\'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"(\(*)x\)*"),
        ({"grammar": 'root ::= "n=" digit digit\ndigit ::= [0-9]'}, "n=[0-9]{2}"),
    ],
)
@pytest.mark.any_device
def test_each_kind_of_grammar(engine, structured, pattern):
    for seed in range(3):
        (update,) = run(engine, [PROMPTS[0]], under(seed, **structured))
        assert re.fullmatch(pattern, text_of(engine, update))


@pytest.mark.parametrize("structured", [{"choice": ['"<|end|>"']}, {"json": {"const": "<|end|>"}}])
def test_a_grammars_text_never_becomes_a_control_token(engine, structured):
    (update,) = run(engine, [PROMPTS[0]], under(**structured))
    assert update.token_ids == [*engine.tokenizer.encode('"<|end|>"', whole_prompt=False), RETURN]


def test_grammars_and_free_requests_share_steps_and_survive_preemption(engine, want):
    settings = [under(1, regex="[a-z]{30}"), GREEDY, under(2, regex="[A-Z]{30}"), under(3, json=POINT | COMPACT)]
    alone = [run(engine, [PROMPTS[3]], params)[0].token_ids for params in settings]

    preemptions = engine.status.preemptions
    for params in settings:
        engine.add(PROMPTS[3], params)
    lower, free, upper, point = updates = drain(engine)

    assert engine.status.preemptions > preemptions
    assert [update.token_ids for update in updates] == alone and free.token_ids == want[3]
    assert re.fullmatch("[a-z]{30}[A-Z]{30}", text_of(engine, lower) + text_of(engine, upper))
    jsonschema.validate(json.loads(text_of(engine, point)), POINT)


def test_max_tokens_cuts_it_and_ignore_eos_frees_what_follows(engine):
    (cut,) = run(engine, [PROMPTS[0]], like(under(regex=DIGITS), max_tokens=5))
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 5)

    (longer,) = run(engine, [PROMPTS[0]], like(under(regex="a"), max_tokens=9, ignore_eos=True))
    assert longer.token_ids[1] == RETURN and len(set(longer.token_ids[2:])) > 1


def test_a_grammar_that_is_compiling_holds_up_no_other_request(engine, want, monkeypatch):
    may_finish = threading.Event()
    safe_source = Trials.safe_source
    monkeypatch.setattr(Trials, "safe_source", lambda *args: may_finish.wait(60) and safe_source(*args))

    engine.add(PROMPTS[0], under(regex="slow"))
    aborted = engine.add(PROMPTS[0], under(regex="never"))
    engine.add(PROMPTS[1], GREEDY)
    token_ids = []
    while len(token_ids) < len(want[1]):
        token_ids += [token for update in engine.step() for token in update.token_ids]
    assert token_ids == want[1] and engine.status.waiting == 2

    engine.abort(aborted)
    may_finish.set()
    assert [text_of(engine, update) for update in drain(engine)] == ["slow"]


def test_a_grammar_that_fails_midway_fails_only_its_request(engine, want):
    engine.add(PROMPTS[0], under(grammar='start: "ab" endless\nendless: endless "c"'))
    engine.add(PROMPTS[1], GREEDY)
    failed, other = drain(engine)
    assert "failed after" in failed.error and failed.is_bad_request and failed.finish_reason is None
    assert other.token_ids == want[1]


@pytest.mark.parametrize(
    ("structured", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"properties": {"a": {"not": {"type": "null"}}}}}, '"not"'),
        ({"json": {"if": {"type": "null"}, "then": {}}}, '"if"'),
        ({"json": {"contains": {"type": "null"}}}, "contains"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": {"enum": ["a" * (1 << 18)]}}, "limit of 262144"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": CHAIN}, "nested too deeply"),
        ({"json": {"description": "long " * 400, "uniqueItems": True}}, "uniqueItems"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "[a"}, "supported: invalid regex .* unclosed character class$"),
        ({"grammar": "words"}, "neither Lark"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choice": "yes"}, "list of at least one string"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({}, "exactly one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, structured, message):
    with pytest.raises(ValueError, match=message):
        offline.check(engine, offline.Task("a prompt", Prompt(None, PROMPTS[0]), under(**structured)))


def test_min_tokens_is_refused():
    with pytest.raises(ValueError, match="min_tokens cannot go with structured output"):
        like(under(regex="a"), min_tokens=1)


@pytest.mark.parametrize("structured", [{"json": POINT}, {"choice": ["a", "b"]}, {"json_object": True}])
def test_a_grammar_crosses_to_another_rank(structured):
    new = NewRequest(1, [2], under(**structured), 3)
    assert sent(new) == new
