"""The `--input` file: one JSON object a line."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jax_moe.sampling_params import SamplingParams
from jax_moe.text import prompts
from jax_moe.textfile import JsonObject, JsonValue, encoding_of, parse_object
from jax_moe.validation import is_integer

MAX_LINE = 64 << 20
_SETTINGS = ("seed", "max_tokens")
_INTEGER_FIELDS = ("id", *_SETTINGS)
_FIELDS = (*prompts.FORMS, *prompts.CHAT_FIELDS, *_INTEGER_FIELDS)
_MAX_EXACT_FLOAT = 2**53
_DIGEST_LENGTH = 16


class Input(NamedTuple):
    name: str  # For error messages.
    fields: JsonObject
    params: SamplingParams

    @property
    def digest(self) -> str:
        """Tells whether a saved result answers this very input."""
        return digest_of(self.fields)


def digest_of(value: JsonValue) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def read(path: Path, defaults: SamplingParams) -> list[Input]:
    try:
        inputs = [checked(name, parse_object(line, name), defaults) for name, line in _lines(path)]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not text: {error}") from None

    if not inputs:
        raise ValueError(f"{path} has no prompts")
    return inputs


def checked(name: str, fields: JsonObject, defaults: SamplingParams) -> Input:
    fields = _without_table_artefacts(fields)
    try:
        _check_fields(fields)
        settings = {key: fields[key] for key in _SETTINGS if key in fields}
        params = dataclasses.replace(defaults, **settings) if settings else defaults
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return Input(name, fields, params)


def _without_table_artefacts(fields: JsonObject) -> JsonObject:
    """Tables export a gap as null, and a column of integers that has gaps as floats."""
    fields = {key: value for key, value in fields.items() if value is not None}
    for key in _INTEGER_FIELDS:
        value = fields.get(key)
        if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
            fields[key] = int(value)
    return fields


def _check_fields(fields: JsonObject) -> None:
    unknown = fields.keys() - _FIELDS
    if unknown:
        raise ValueError(f"unknown field {min(unknown)!r:.80}; a line can have {', '.join(_FIELDS)}")

    prompts.check_form(fields)
    if "id" in fields and not (isinstance(fields["id"], str) or is_integer(fields["id"])):
        raise ValueError("id must be a string or an integer")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """The name and the text of each line that is not blank."""
    with path.open("rb") as raw:
        # Bytes that are not text become surrogates, so that the error can name their line.
        file = io.TextIOWrapper(raw, encoding_of(raw.peek(2)), errors="surrogateescape")

        number = 0
        while line := file.readline(MAX_LINE + 1):
            number += 1
            name = f"{path}, line {number}"
            if len(line) > MAX_LINE:
                raise ValueError(f"{name}: longer than the limit of {MAX_LINE >> 20} MiB")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise ValueError(f"{name}: not UTF-8 text") from None

            line = line.lstrip("\ufeff").strip()  # Joined files each bring a byte-order mark.
            if number == 1 and line in ("[", "{"):
                raise ValueError(f"{name}: not valid JSON Lines: each input must be one JSON object on one line")
            if line:
                yield name, line
