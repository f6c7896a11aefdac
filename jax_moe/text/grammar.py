"""Structured output in Lark, the language of `llguidance`'s grammars."""

import json

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.textfile import JsonObject

ANY_TEXT = "/(?s:.*)/"

_OPTIONS = "x-guidance"  # The keyword under which a schema can give `llguidance` options.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # Without a bound, a model can get stuck in it.


def source(structured: StructuredOutputsParams) -> str:
    """The whole grammar."""
    # To force a text, the library would tokenise it, and so turn the spelling of a control token into the token.
    return f'%llguidance {{"no_forcing": true}}\nstart: {expression(structured)}'


def expression(structured: StructuredOutputsParams) -> str:
    """The body of a rule that matches what was asked for."""
    # Only structured output needs `llguidance`.
    from llguidance import regex_to_lark

    if structured.regex is not None:
        return f"/{regex_to_lark(structured.regex, use_ascii='dw')}/" if structured.regex else '""'
    if structured.choice is not None:
        return " | ".join(map(literal, structured.choice))
    if structured.grammar is not None:
        return f"%lark {{\n{_as_lark(structured.grammar)}\n}}"
    return json_expression(structured.schema or {})


def json_expression(schema: JsonObject, lenient: bool = False) -> str:
    """`lenient` passes over the keywords that cannot be enforced, which are otherwise an error."""
    options = schema.get(_OPTIONS, {})
    if not isinstance(options, dict):
        raise ValueError(f"a schema's {_OPTIONS} must be an object")

    defaults: JsonObject = {"lenient": lenient}
    if "whitespace_flexible" not in options:
        defaults["whitespace_pattern"] = _WHITESPACE
    return f"%json {StructuredOutputsParams(json=schema | {_OPTIONS: defaults | options}).json}"


def literal(text: str) -> str:
    return json.dumps(text)


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"the grammar is neither Lark, with a rule `start`, nor GBNF: {error!s:.300}") from None
