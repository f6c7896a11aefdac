"""Structured output in Lark, the language of `llguidance`'s grammars.

`source` parses what users wrote, which can take any time, so only the process of `trial.py` calls it.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.grammar.schema_numbers import with_exact_numbers
from jax_moe.textfile import JsonObject, JsonValue

ANY_TEXT = "/(?s:.*)/"

_OPTIONS = "x-guidance"  # The keyword under which a schema can give `llguidance` options.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # Without a bound, a model can get stuck in it.
_SIGN_OF_LARK = re.compile(r"^[ \t]*(%llguidance\b|start\s*:)", re.MULTILINE)
_PARAMETRIC_RULE = re.compile(r"::\s*_\s*[:.\[{]")


class Subgrammar(NamedTuple):
    """A user's schema or grammar, as one rule of a larger grammar."""

    structured: StructuredOutputsParams
    lenient: bool = False  # Pass over the keywords that cannot be enforced, which are otherwise an error.


def composed(rules: str, subgrammars: Mapping[str, Subgrammar]) -> StructuredOutputsParams:
    """Return the grammar of our own `rules`, which refer to `subgrammars` by name. Nothing is parsed yet."""
    packed = {name: [_given_fields(each.structured), each.lenient] for name, each in subgrammars.items()}
    return StructuredOutputsParams(_composed=json.dumps([rules, packed], ensure_ascii=False, separators=(",", ":")))


def source(structured: StructuredOutputsParams, loosens: bool = False) -> str:
    """Return the whole grammar in Lark. `loosens` takes the time to mend lenient subgrammars that do not compile."""
    if structured._composed:
        rules, packed = json.loads(structured._composed)
        subgrammars = {
            name: Subgrammar(StructuredOutputsParams(**given), lenient) for name, (given, lenient) in packed.items()
        }
    else:
        rules, subgrammars = "", {"start": Subgrammar(structured)}

    if loosens:
        subgrammars = {name: _loosened(each) if each.lenient else each for name, each in subgrammars.items()}

    # To force a text, the library would tokenise it, and so turn the spelling of a control token into the token.
    options = '%llguidance {"no_forcing": true}'
    return "\n".join([options, *(f"{name}: {_expression(each)}" for name, each in subgrammars.items()), rules])


def literal(text: str) -> str:
    return json.dumps(text)


def _loosened(subgrammar: Subgrammar) -> Subgrammar:
    """Drop the patterns that the library lacks, or else the schema. Its own leniency covers only unknown keywords."""
    schema = _without_unsupported_patterns(subgrammar.structured.schema)
    return Subgrammar(StructuredOutputsParams(json=schema if _compiles(schema) else {"type": "object"}), lenient=True)


def _without_unsupported_patterns(schema: JsonValue) -> JsonValue:
    if isinstance(schema, list):
        return list(map(_without_unsupported_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: value if keyword in ("const", "enum") else _without_unsupported_patterns(value)
        for keyword, value in schema.items()
        if keyword != "pattern" or not isinstance(value, str) or _compiles({"type": "string", "pattern": value})
    }


def _compiles(schema: JsonObject) -> bool:
    from llguidance import LLMatcher

    try:
        is_error, _ = LLMatcher.validate_grammar_with_warnings(f"start: {_json_expression(schema, lenient=True)}")
    except ValueError:
        return False
    return not is_error


def _given_fields(structured: StructuredOutputsParams) -> JsonObject:
    if structured.schema is not None:  # As text it would be escaped again, and count for more of the limit.
        return {"json": structured.schema}
    return {name: value for name, value in vars(structured).items() if value is not None}


def _expression(subgrammar: Subgrammar) -> str:
    """Return the body of a rule that matches the subgrammar."""
    from llguidance import regex_to_lark  # Only structured output needs `llguidance`.

    structured = subgrammar.structured
    if structured.regex is not None:
        return f"/{regex_to_lark(structured.regex, use_ascii='dw')}/" if structured.regex else '""'
    if structured.choice is not None:
        # As one terminal, any number of labels is one item for the parser.
        return _nested(f"start: LABEL\nLABEL: {' | '.join(map(literal, structured.choice))}")
    if structured.grammar is not None:
        return _nested(_as_lark(structured.grammar))
    return _json_expression(structured.schema or {}, subgrammar.lenient)


def _nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"


def _json_expression(schema: JsonObject, lenient: bool) -> str:
    options = schema.get(_OPTIONS, {})
    if not isinstance(options, dict):
        raise ValueError(f"a schema's {_OPTIONS} must be an object")

    defaults: JsonObject = {"lenient": lenient}
    if "whitespace_flexible" not in options:
        defaults["whitespace_pattern"] = _WHITESPACE
    return f"%json {json.dumps(with_exact_numbers(schema, lenient) | {_OPTIONS: defaults | options})}"


def _as_lark(grammar: str) -> str:
    # The library's own test for Lark takes time in the square of a run of blank lines.
    if _SIGN_OF_LARK.search(grammar):
        if _PARAMETRIC_RULE.search(grammar):
            raise ValueError("it has a parametric rule (`name::_`), and the time for one token's mask has no bound")
        return grammar

    try:
        return _from_gbnf(grammar)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"the grammar is neither Lark, with a rule `start`, nor GBNF: {error!s:.300}") from None


def _from_gbnf(grammar: str) -> str:
    """Translate GBNF into Lark, and make a terminal of a root without recursion, whose masks are far quicker.

    The library does that for every rule but the root.
    """
    from llguidance import gbnf_to_lark as gbnf

    rules = gbnf.GrammarParser().parse(grammar)
    gbnf.resolve(rules)
    lark = gbnf.gbnf_to_lark(grammar)
    if rules["start"].alternatives.is_terminal():
        return lark.replace("\nstart:", "\nstart: _ROOT\n_ROOT:", 1)
    return lark
