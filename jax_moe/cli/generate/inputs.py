"""Reads and checks the `--input` file, which has one JSON object a line."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from jax_moe.sampling_params import SamplingParams
from jax_moe.text import prompts
from jax_moe.textfile import JsonObject, JsonValue, json_lines, parse_object
from jax_moe.validation import is_integer

_SETTINGS = ("seed", "max_tokens")
_INTEGER_FIELDS = ("id", *_SETTINGS)
_FIELDS = (*prompts.FIELDS, *_INTEGER_FIELDS)
_MAX_EXACT_FLOAT = 2**53
_DIGEST_LENGTH = 16


class Input(NamedTuple):
    name: str  # For error messages.
    fields: JsonObject
    params: SamplingParams

    @property
    def digest(self) -> str:
        """A hash that tells whether a saved result answers this very input."""
        return digest_of(self.fields)


def digest_of(value: JsonValue) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def read(path: Path, defaults: SamplingParams) -> list[Input]:
    inputs = [checked(line.name, parse_object(line.text, line.name), defaults) for line in json_lines(path)]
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
    """Undo what tables do on export: a gap becomes null, and a column of integers with gaps becomes floats."""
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
