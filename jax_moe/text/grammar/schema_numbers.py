"""Rewrites a JSON schema's numbers so that `llguidance` allows no value that the schema forbids.

The library holds every number as a float, which its JSON parser can miss by the last bit.
"""

import decimal
import json
from decimal import Decimal

from jax_moe.textfile import JsonObject, JsonValue

_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # The sign of a step inside.
_VALUES = ("const", "enum")
_NOT_SCHEMAS = (*_VALUES, "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")

_DIGITS = 15  # A float keeps any decimal number of so many digits.
_LEAST_STEP = Decimal("1e-22")  # The parser reads no smaller power of ten exactly.
_LARGEST_BOUND = Decimal("9.22337203685476e18")  # The library's integers have 64 bits.


def with_exact_numbers(schema: JsonValue, lenient: bool) -> JsonValue:
    """Return a copy with safe bounds. A constant that would change is an error, or if `lenient` is not enforced."""
    if isinstance(schema, list):
        return [with_exact_numbers(each, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema

    result: JsonObject = {}
    for keyword, value in schema.items():
        if keyword in _VALUES and (number := _first_altered(value)) is not None:
            if not lenient:
                raise ValueError(f"{keyword} has the number {number!r:.80}, which has too many digits: use a string")
        elif keyword in _INWARD and type(value) in (int, float):
            result[keyword] = _safe_bound(keyword, value)
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {name: with_exact_numbers(each, lenient) for name, each in value.items()}
        else:
            # A reference can point under any other keyword, so that may hold schemas too.
            result[keyword] = value if keyword in _NOT_SCHEMAS else with_exact_numbers(value, lenient)
    return result


def _safe_bound(keyword: str, bound: float) -> float:
    """Return the bound, or one just inside it if the library would let a value beyond it pass."""
    inward = _INWARD[keyword]
    exact = Decimal(repr(bound)) * inward  # From here on it is a lower bound.
    if exact > _LARGEST_BOUND:
        raise ValueError(f"{keyword} is {bound!r:.80}, and only numbers within 64 bits can be enforced")
    if exact < -_LARGEST_BOUND:
        return float(-_LARGEST_BOUND * inward)

    # The library lets 0 pass for "above 0, up to 0.5", and likewise for any whole number.
    may_pass_itself = keyword.startswith("exclusive") and exact == int(exact) and 0 <= exact < 10 ** (_DIGITS - 1)
    if _is_read_exactly(bound) and not may_pass_itself:
        return bound

    upward = decimal.Context(_DIGITS, decimal.ROUND_CEILING)
    return float(upward.next_plus(upward.plus(exact)) * inward if exact else _LEAST_STEP * inward)


def _is_read_exactly(number: float) -> bool:
    """Return True only if the library's parser surely reads the number without rounding."""
    if not abs(number) < 2**53:
        return False
    _, digits, exponent = Decimal(repr(number)).normalize().as_tuple()
    return isinstance(number, int) or (len(digits) <= _DIGITS and int(exponent) >= _LEAST_STEP.adjusted())


def _first_altered(value: JsonValue) -> float | None:
    """Return the first number in a constant for which the library would write another one."""
    if isinstance(value, dict | list):
        numbers = map(_first_altered, value.values() if isinstance(value, dict) else value)
        return next((number for number in numbers if number is not None), None)
    if type(value) not in (int, float) or _is_read_exactly(value):
        return None

    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), f"start: %json {json.dumps({'const': value})}", log_level=0)
    written = matcher.compute_ff_bytes().decode()
    return None if written and Decimal(written) == Decimal(repr(value)) else value
