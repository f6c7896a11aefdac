"""The `--input` file: one JSON object a line."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_moe.sampling_params import SamplingParams
from jax_moe.text import prompts
from jax_moe.textfile import encoding_of, parse_object
from jax_moe.validation import is_integer

MAX_LINE = 64 << 20
_SETTINGS = ("seed", "max_tokens")


class Input(NamedTuple):
    name: str  # For error messages.
    fields: dict[str, Any]
    params: SamplingParams

    @property
    def digest(self) -> str:
        """Tells whether a saved result answers this very input."""
        return hashlib.sha256(json.dumps(self.fields, sort_keys=True).encode()).hexdigest()[:16]


def checked(name: str, fields: dict[str, Any], defaults: SamplingParams) -> Input:
    fields = {key: value for key, value in fields.items() if value is not None}  # Tables export gaps as null.
    for key in fields.keys() & {*_SETTINGS, "id"}:  # And they export a column of integers that has gaps as floats.
        if isinstance(value := fields[key], float) and value.is_integer() and abs(value) < 2**53:
            fields[key] = int(value)
    try:
        if unknown := fields.keys() - {*prompts.FORMS, *_SETTINGS, "id"}:
            known = ", ".join((*prompts.FORMS, "id", *_SETTINGS))
            raise ValueError(f"unknown field {min(unknown)!r:.80}; a line can have {known}")
        prompts.check_form(fields)
        if not (isinstance(fields.get("id", ""), str) or is_integer(fields["id"])):
            raise ValueError("id must be a string or an integer")
        settings = {key: fields[key] for key in _SETTINGS if key in fields}
        return Input(name, fields, dataclasses.replace(defaults, **settings) if settings else defaults)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as raw:
        # Bytes that are not text become surrogates, so that the error can name their line.
        file = io.TextIOWrapper(raw, encoding_of(raw.peek(2)), errors="surrogateescape")
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            name = f"{path}, line {number}"
            if len(line) > MAX_LINE:
                raise ValueError(f"{name}: longer than the limit of {MAX_LINE >> 20} MiB")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise ValueError(f"{name}: not UTF-8 text") from None
            line = line.lstrip("\ufeff").strip()  # Joined files each bring a byte-order mark.
            if line in ("[", "{") and number == 1:
                raise ValueError(f"{name}: not valid JSON Lines: each input must be one JSON object on one line")
            if line:
                yield name, line


def read(path: Path, defaults: SamplingParams) -> list[Input]:
    try:
        inputs = [checked(name, parse_object(line, name), defaults) for name, line in _lines(path)]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not text: {error}") from None
    if not inputs:
        raise ValueError(f"{path} has no prompts")
    return inputs
