"""Parsing a request's body within limits, and handing out its fields. A field that no route takes is an error."""

import json
import math
from typing import NoReturn, TypeVar

from jax_moe.server.errors import ApiError
from jax_moe.server.parsing import unsupported
from jax_moe.text.records import FieldError, Record, check_supported, read, unknown_field
from jax_moe.textfile import JsonValue

MAX_BODY = 8 << 20
MAX_DEPTH = 64
MAX_BRACKETS = 1 << 20  # No other thread runs while the parser makes their lists and objects.

R = TypeVar("R", bound=Record)


class Fields:
    """The fields of a body that no part of the route has read yet. Null counts as absent."""

    def __init__(self, values: JsonValue) -> None:
        if not isinstance(values, dict):
            raise ApiError("the body must be a JSON object")
        self._left = {name: value for name, value in values.items() if value is not None}

    def has(self, name: str) -> bool:
        return name in self._left

    def read(self, record: type[R]) -> R:
        """Take the fields that the record has."""
        given = {name: self._left.pop(name) for name in record.__struct_fields__ if name in self._left}
        return read(given, record, "")

    def take(self, name: str, kind: object = JsonValue) -> JsonValue:
        return read(self._left.pop(name), kind, name) if name in self._left else None

    def require(self, name: str, kind: object) -> JsonValue:
        if name not in self._left:
            raise FieldError(name, "is missing")
        return self.take(name, kind)

    def finish(self) -> None:
        """Refuse whatever the route has not taken, unless it cannot change the answer."""
        for name, value in self._left.items():
            if lacking := unsupported.LACKING.get(name):
                check_supported(name, value, [lacking.neutral], lacking.advice)
        for name in self._left:
            if name not in unsupported.LACKING and name not in unsupported.WITHOUT_EFFECT:
                raise unknown_field("", name)


def parsed_bytes(body: bytes) -> int:
    """Estimate the memory that the body's values will take, without parsing it."""
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_BRACKETS:
        raise ApiError(f"the body has more than {MAX_BRACKETS} opening brackets and braces")
    return 2 * len(body) + 64 * body.count(b",") + 192 * brackets


def parse_json(text: bytes | str) -> JsonValue:
    """Parse with `json`, since `msgspec` would hold the GIL for seconds over a body of large floats."""
    try:
        value = json.loads(text, parse_float=_read_float, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None

    _check_nested_values(value)
    return value


def _read_float(text: str) -> float:
    """Read a finite number. Being Python code, this also lets other threads run while a million floats are parsed."""
    number = float(text)
    if math.isinf(number):
        raise ValueError(f"the number {text:.40} is too large")
    return number


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep() -> ApiError:
    return ApiError(f"the JSON is nested more than {MAX_DEPTH} deep")


def _check_nested_values(body: JsonValue) -> None:
    """Refuse deep nesting and lone surrogates. Going level by level is quick even for millions of token ids."""
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        try:
            "".join(value for value in level if type(value) is str).encode()
        except UnicodeEncodeError:
            raise ApiError("a string has a lone surrogate") from None

        inner = []
        for value in level:
            if type(value) is list:
                inner += value
            elif type(value) is dict:
                inner += value.keys()
                inner += value.values()

        level = [value for value in inner if type(value) is not int]
        if not level:
            return
    raise _too_deep()
