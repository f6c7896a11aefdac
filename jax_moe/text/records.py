"""Reading JSON into typed `msgspec` records, with errors that name the field and say what it takes."""

import functools
import json
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

import msgspec
from msgspec import inspect

from jax_moe.textfile import JsonValue

# Clients attach these to any object. They cannot change an answer.
LABELS = ("metadata", "client_metadata", "provider_specific_fields", "cache_control")

_LOCATION = re.compile(r" - at `\$([\w.\[\]]*)`$")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_WRONG_TYPE = re.compile(r"Expected `([\w |]+)`, got")
_TYPE_NAMES = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}


class FieldError(ValueError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field} {reason}")
        self.field = field
        self.reason = reason


class Record(msgspec.Struct, kw_only=True):
    """A JSON object from a user. Its `__post_init__` may raise a `FieldError` for one of its own fields."""

    ignored: ClassVar[Collection[str] | None] = LABELS  # The other fields that it may have. None allows any.

    def may_have(self, name: str) -> bool:
        return self.ignored is None or name in self.ignored or name == self.__struct_config__.tag_field


def read(given: JsonValue, kind: object, path: str, *, allows_unknown: bool = False) -> JsonValue:
    """Return `given` as a value of the type `kind`. `path` names it in an error, and is empty for a whole body."""
    try:
        value = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise _explained(error, given, kind, path) from None

    if not allows_unknown:
        _refuse_unknown(given, value, path)
    return value


def check_supported(name: str, value: JsonValue, supported: Sequence[JsonValue], advice: str = "") -> None:
    """Refuse a value that asks for something that we cannot do. Null counts as absent."""
    if value is not None and value not in supported:
        raise FieldError(name, _unsupported(value, supported) + (f": {advice}" if advice else ""))


def unknown_field(path: str, name: str) -> FieldError:
    return FieldError(_joined(path, f".{name:.80}"), "is not supported: leave it out")


def _refuse_unknown(given: JsonValue, value: object, path: str) -> None:
    """Refuse unknown fields unless they are null. `msgspec` would refuse the nulls that clients send back too."""
    if isinstance(value, list) and value and isinstance(value[0], Record):
        for index, pair in enumerate(zip(given, value, strict=True)):
            _refuse_unknown(*pair, f"{path}[{index}]")

    elif isinstance(value, Record):
        for name, inner in given.items():
            if name in value.__struct_fields__:
                _refuse_unknown(inner, getattr(value, name), _joined(path, f".{name}"))
            elif inner is not None and not value.may_have(name):
                raise unknown_field(path, name)


def _explained(error: msgspec.ValidationError, given: JsonValue, kind: object, path: str) -> FieldError:
    own = error.__cause__
    message = str(error).removeprefix(str(own or ""))
    location = found[1] if (found := _LOCATION.search(message)) else ""
    field = _joined(path, location)

    if isinstance(own, FieldError):
        return FieldError(_joined(field, f".{own.field}"), own.reason)
    if missing := _MISSING.match(message):
        return FieldError(_joined(field, f".{missing[1]}"), "is missing")

    steps = [name or int(index) for name, index in _STEP.findall(location)]
    value = functools.reduce(operator.getitem, steps, given)
    if expected := _WRONG_TYPE.match(message):
        wanted = " or ".join(_TYPE_NAMES[name] for name in expected[1].split(" | ") if name != "null")
        return FieldError(field, f"must be {wanted}, not {value!r:.80}")
    if message.startswith(("Invalid value", "Invalid enum value")):
        return FieldError(field, _unsupported(value, list(_choices(inspect.type_info(kind), steps))))
    return FieldError(field, f"must be valid: {_LOCATION.sub('', str(error)):.200}")


def _choices(kind: inspect.Type, steps: Sequence[str | int]) -> Iterator[JsonValue]:
    """Yield the values that the type allows at the end of a path."""
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _choices(member, steps)
    elif isinstance(kind, inspect.LiteralType) and not steps:
        yield from kind.values
    elif isinstance(kind, inspect.ListType) and steps:
        yield from _choices(kind.item_type, steps[1:])
    elif isinstance(kind, inspect.StructType) and steps:
        if steps[0] == kind.tag_field:
            yield kind.tag
        for field in kind.fields:
            if field.name == steps[0]:
                yield from _choices(field.type, steps[1:])


def _unsupported(value: JsonValue, supported: Sequence[JsonValue]) -> str:
    reason = f"= {json.dumps(value):.80} is not supported"
    spelled = dict.fromkeys(json.dumps(each) for each in supported if each is not None)
    return f"{reason}, only {' or '.join(spelled)}" if spelled else reason


def _joined(path: str, rest: str) -> str:
    return (path + rest).removeprefix(".")
