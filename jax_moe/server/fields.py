"""A request's JSON, checked field by field. A field that nobody takes is an error."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from jax_moe.sampling_params import COLUMNS, SamplingParams

MAX_BODY = 8 << 20
MAX_DEPTH = 64
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

REQUIRED: Any = object()
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse(body: bytes) -> "Fields":
    too_deep = ApiError(f"the JSON is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        try:
            "".join(each for each in level if type(each) is str).encode()
        except UnicodeEncodeError:
            raise ApiError("a string has a lone surrogate") from None
        containers = [
            (*each, *each.values()) if type(each) is dict else each for each in level if type(each) in (dict, list)
        ]
        if not (level := [inner for each in containers for inner in each if type(inner) is not int]):
            return Fields(value, "")
    raise too_deep


class Fields:
    """Null counts as absent."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise ApiError(f"{where or 'the body'} must be a JSON object", param=where or None)
        self._left = {name: value for name, value in values.items() if value is not None}
        self._prefix = where and f"{where}."

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise ApiError(f"{self._prefix}{name:.80} {reason}", param=f"{self._prefix}{name:.80}")

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name not in self._left:
            return self.refuse(name, "is missing") if default is REQUIRED else default
        value = self._left.pop(name)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            self.refuse(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {value!r:.80}")
        return value

    def choose(self, name: str, *allowed: Any) -> Any:
        """The first is the default. Any other value asks for something that we cannot do."""
        value = self._left.pop(name, allowed[0])
        if value not in allowed:
            supported = " or ".join(json.dumps(each) for each in allowed)
            self.refuse(name, f"= {json.dumps(value):.80} is not supported, only {supported}")
        return value

    def section(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), self._prefix + name)

    def sections(self, name: str) -> Iterator["Fields"]:
        for index, values in enumerate(self.take(name, list, default=[])):
            yield Fields(values, f"{self._prefix}{name}[{index}]")

    def has(self, name: str) -> bool:
        return name in self._left

    def is_text(self, name: str) -> bool:
        return isinstance(self._left.get(name), str)

    def finish(self, *harmless: str) -> None:
        """`harmless` fields cannot change the answer."""
        for name in self._left:
            if name not in harmless:
                self.refuse(name, "is not supported")


def sampling_params(fields: Fields, **settled: Any) -> SamplingParams:
    """The settings that all routes share, OpenAI's and then vLLM's."""
    for name, neutral in (("logit_bias", {}), ("repetition_penalty", 1), ("min_p", 0), ("min_tokens", 0)):
        fields.choose(name, neutral)
    kinds: dict[str, tuple[type, ...]] = {name: (column.kind,) for name, column in COLUMNS.items()}
    kinds |= {"seed": (int,), "stop": (str, list), "ignore_eos": (bool,), "stop_token_ids": (list,)}
    given = {name: value for name, kind in kinds.items() if (value := fields.take(name, *kind)) is not None}
    for name in ("stop", "stop_token_ids"):
        if isinstance(given.get(name), list) and len(given[name]) > MAX_STOPS:
            fields.refuse(name, f"can have up to {MAX_STOPS} items")
    if given.get("stop") == "":
        del given["stop"]
    params = SamplingParams(**given, **settled)
    if any(len(stop) > MAX_STOP_LENGTH for stop in params.stop or ()):
        fields.refuse("stop", f"can have up to {MAX_STOP_LENGTH} characters in a string")
    return params
