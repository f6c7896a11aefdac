"""What a compiled grammar allows, in a vocabulary of bytes, and the limits on what a grammar may cost."""

import itertools
import json
import random
from decimal import Decimal
from types import SimpleNamespace

import jsonschema
import psutil
import pytest

from jax_moe import StructuredOutputsParams
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.text.grammar.matcher import Grammars, check_compiled
from tests.support.checkpoints import RETURN
from tests.support.odd_requests import gbnf_chain, nested_terminals

BOUNDS = [0, 1, -1, 0.5, -0.5, 0.05, 1.5, -1.5, 9, 99.99, 1e-7, 1e-30, 0.1 + 0.2, 123456789.12345679, 1e18, 1e308]
BOUNDS += [2**53, 2**53 + 1, -(2**53) - 1, 1234567890123456789, 2**63 - 1, -(2**63), 2**64 - 1]


@pytest.fixture(scope="module")
def grammars(narrow):
    return Grammars(Checkpoint(narrow.dense).tokenizer, 261)


def compiled(grammars, **structured):
    compiling = grammars.compile(StructuredOutputsParams(**structured))
    check_compiled(compiling)
    return compiling.result()


def allows(grammars, grammar, text):
    matcher = grammars.matcher(grammar)
    for token in [*grammars.tokenizer.encode(text, whole_prompt=False), RETURN]:
        if not grammars.masks({0: matcher}, rows=1)[0, token // 32] >> token % 32 & 1 or matcher.error:
            return False
        matcher.advance([token])
    return True


@pytest.mark.parametrize(
    ("bounds", "allowed", "forbidden"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.25", "0.000001"], ["0", "0.0", "-0", "0.6"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.001"], ["0", "-0", "-0.0"]),
        ({"exclusiveMinimum": 0, "allOf": [{"maximum": 0.5}]}, ["0.1"], ["0"]),
        ({"exclusiveMinimum": 3.0, "exclusiveMaximum": 3.5}, ["3.01", "3.4"], ["3", "3.0", "3.5"]),
        ({"exclusiveMinimum": 0, "multipleOf": 0.01}, ["0.01", "1", "19.99"], ["0", "0.00", "0.001"]),
        ({"type": "integer", "exclusiveMinimum": 0}, ["1", "10"], ["0"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["1234567890123456789"], [str(2**63)]),
        ({"enum": [2**53, 1e-7, 0.30000000000000004]}, [str(2**53), "0.30000000000000004"], ["0.3"]),
    ],
)
def test_numbers_at_their_bounds(grammars, bounds, allowed, forbidden):
    grammar = compiled(grammars, json={"type": "number"} | bounds)
    assert [text for text in allowed + forbidden if allows(grammars, grammar, text)] == allowed


def test_no_number_outside_its_bounds_is_allowed(grammars):
    rng = random.Random(0)
    accepted = 0
    for _ in range(100):
        low, high = sorted(rng.choices(BOUNDS, k=2))
        schema = {"type": rng.choice(["number", "integer"])}
        schema |= {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        try:
            grammar = compiled(grammars, json=schema)
        except ValueError:
            continue

        oracle = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
        near = {Decimal(repr(each)) + step for each in (low, high, float(low), float(high)) for step in (-1, 0, 1)}
        for number in near | {Decimal(int(float(low))), Decimal(int(float(high)))}:
            if allows(grammars, grammar, f"{number:f}"):
                accepted += 1
                assert oracle.is_valid(int(number) if number == int(number) else number), (schema, number)
    assert accepted > 100


@pytest.mark.parametrize("number", [1234567890123456789, -(2**53) - 1, 0.9219328425413227, 10**400])
@pytest.mark.parametrize(
    "place",
    [
        lambda number: {"enum": ["a", number]},
        lambda number: {"const": {"ids": [number]}},
        lambda number: {"properties": {"default": {"const": number}}},
        lambda number: {"$ref": "#/components/id", "components": {"id": {"const": number}}},
    ],
)
def test_a_constant_that_would_come_out_as_another_number_is_refused(grammars, number, place):
    with pytest.raises(ValueError, match=f"has the number {str(number)[:20]}"):
        compiled(grammars, json=place(number))


def test_only_keywords_are_taken_for_keywords(grammars):
    value = {"exclusiveMinimum": 0}
    schema = {"properties": {"enum": {"const": value}}, "default": {"const": 1234567890123456789}}
    assert allows(grammars, compiled(grammars, json=schema), json.dumps({"enum": value}))


def test_thousands_of_alternatives(grammars):
    labels = [f"label {number}" for number in range(12_000)]
    choice = compiled(grammars, choice=["", *labels])
    assert [allows(grammars, choice, text) for text in ("", "label 1", "label 11999", "label 12000")] == [1, 1, 1, 0]

    rule = compiled(grammars, grammar="start: " + " | ".join(map(json.dumps, labels[:3000])))
    assert allows(grammars, rule, "label 2999")

    optional = {"properties": {label: {"type": "integer"} for label in labels[:600]}, "additionalProperties": False}
    assert allows(grammars, compiled(grammars, json=optional), '{"label 1": 1, "label 599": 2}')


def test_blank_lines_before_a_grammar_cost_nothing(grammars):
    assert allows(grammars, compiled(grammars, grammar="\n" * 200_000 + 'root ::= "a"'), "a")
    with pytest.raises(ValueError, match="neither Lark"):
        compiled(grammars, grammar="\n" * 200_000 + "root")


def test_a_grammar_that_takes_without_end_is_refused_and_never_reaches_this_process(grammars, monkeypatch):
    grammars.load()
    monkeypatch.delattr("llguidance.LLMatcher")
    monkeypatch.delattr("llguidance.gbnf_to_lark.gbnf_to_lark")
    costly = [{"grammar": nested_terminals(5, 150)}, {"grammar": gbnf_chain(12_000)}]
    for compiling in [grammars.compile(StructuredOutputsParams(**structured)) for structured in costly]:
        with pytest.raises(ValueError, match="takes more than 2 s or 2 GiB"):
            check_compiled(compiling)


def test_gbnf_without_recursion_is_one_terminal(grammars):
    """As two terminals, the first would take the "x" that the second needs."""
    grammar = compiled(grammars, grammar='root ::= word end | char*\nword ::= [a-z]+\nend ::= "x!"\nchar ::= [0-9]')
    assert [allows(grammars, grammar, text) for text in ("abx!", "", "123", "x!", "1a")] == [1, 1, 1, 0, 0]

    nested = compiled(grammars, grammar='root ::= "(" root ")" | "a"')
    assert [allows(grammars, nested, text) for text in ("((a))", "((a)")] == [1, 0]


def test_a_parametric_rule_is_refused(grammars):
    with pytest.raises(ValueError, match="parametric rule"):
        compiled(grammars, grammar='start: p::0x0\np::_: "a" | "b" p::set_bit(0) %if bit_clear(0)')
    assert allows(grammars, compiled(grammars, grammar='start: "std::_Exit"'), "std::_Exit")


def test_the_helper_process_is_started_again_and_ends_with_its_owner(narrow):
    before = set(psutil.Process().children())
    grammars = Grammars(Checkpoint(narrow.dense).tokenizer, 261)
    compiled(grammars, regex="a")
    (helper,) = set(psutil.Process().children()) - before
    helper.kill()
    helper.wait(60)

    assert allows(grammars, compiled(grammars, regex="b"), "b")
    (helper,) = set(psutil.Process().children()) - before
    grammars._loaded = None
    helper.wait(60)


def test_only_the_grammar_whose_masks_are_slow_is_refused(grammars, monkeypatch):
    slow, quick = compiled(grammars, regex="a+"), compiled(grammars, regex="b+")
    clock = [0.0]
    fill = grammars._fill

    def now():
        return clock[0]

    def on_the_clock(masks, rows):
        clock[0] += sum(0.1 if matcher.compiled is slow else 0.0001 for _, matcher in rows)
        fill(masks, rows)

    monkeypatch.setattr(grammars, "_fill", on_the_clock)
    monkeypatch.setattr(grammars.time, "limit", 0.25)
    monkeypatch.setattr("jax_moe.text.grammar.matcher.time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr("jax_moe.text.grammar.time_limit.time", SimpleNamespace(thread_time=now))

    matchers = {row: grammars.matcher(quick if row % 2 else slow) for row in range(500)}
    for _ in range(2):
        masks = grammars.masks(matchers, 500)
        matchers = {row: matcher for row, matcher in matchers.items() if not matcher.error}

    (b,) = grammars.tokenizer.encode("b", whole_prompt=False)
    assert all(row in matchers and masks[row].sum() == 1 << b % 32 for row in range(1, 500, 2))
    assert len(matchers) <= 250 + 4 and now() < 3  # All of them would take 50.


def test_taking_a_token_counts_towards_a_grammars_time_in_a_step(grammars, monkeypatch):
    grammar = compiled(grammars, regex="ab")
    a, b = grammars.tokenizer.encode("ab", whole_prompt=False)
    clock = itertools.count(step=0.1)  # Each piece of work takes a tenth of a second.
    monkeypatch.setattr(grammars.time, "limit", 0.25)
    monkeypatch.setattr("jax_moe.text.grammar.time_limit.time", SimpleNamespace(thread_time=lambda: next(clock)))

    matchers = {row: grammars.matcher(grammar) for row in range(10)}
    for matcher in matchers.values():
        matcher.advance([a])
    grammars.masks(matchers, 10)
    assert [row for row, matcher in matchers.items() if not matcher.error] == [0, 1]

    matchers[0].advance([b])  # The next step has its own time.
    assert not matchers[0].error and matchers[0].library.is_accepting()
