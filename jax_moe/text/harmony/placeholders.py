"""Keeps long texts away from `openai-harmony`.

The library's tokenizer takes time in the square of a word's length, and holds the GIL meanwhile. So the library sees
a placeholder for each long text. Our tokenizer, which takes linear time and lets other threads run, encodes the text.
"""

import json
import re
import secrets

from jax_moe.textfile import JsonValue

_LONG = 128  # Characters. A placeholder would save nothing for a shorter text.
_SURROGATE = re.compile("[\ud800-\udfff]")  # Our tokenizer refuses it with a clear error.
_WORD = re.compile(r"\s+|[^\W\d_]+|(?:[^\w\s]|_)+")  # A run of spaces, of letters or of punctuation.
_MAX_DEFAULT_WORD = 256


class Placeholders:
    """Hands out a placeholder for each long text, and later puts the texts back."""

    def __init__(self) -> None:
        self._mark = secrets.token_hex(16)
        self._numbers: dict[str, int] = {}  # Equal texts get one placeholder, since the library compares some.

    def add(self, text: str) -> str:
        if len(text) < _LONG and not _SURROGATE.search(text):
            return text
        return f"{self._mark}{self._numbers.setdefault(text, len(self._numbers))}{self._mark}"

    def add_schema(self, schema: JsonValue) -> JsonValue:
        """Replace the long texts of a simplified schema, which the library prints as they are."""
        if isinstance(schema, str):
            return self.add(schema)
        if isinstance(schema, list | tuple):
            return list(map(self.add_schema, schema))
        if not isinstance(schema, dict):
            return schema

        replaced = {}
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                replaced[keyword] = {self.add(str(name)): self.add_schema(each) for name, each in value.items()}
            elif keyword == "default" and ("enum" in schema or not isinstance(value, str)):
                replaced[keyword] = _without_long_words(value)  # The library escapes it, so it must see the real one.
            else:
                replaced[keyword] = self.add_schema(value)
        return replaced

    def fill(self, rendered: str) -> str:
        texts = list(self._numbers)
        return re.sub(rf"{self._mark}(\d+){self._mark}", lambda found: texts[int(found[1])], rendered)


def _without_long_words(default: JsonValue) -> JsonValue:
    written = json.dumps(default, ensure_ascii=False, separators=(",", ":"), default=str)
    if max(map(len, _WORD.findall(written)), default=0) > _MAX_DEFAULT_WORD:
        raise ValueError(f"a tool's parameter has a default with a word of more than {_MAX_DEFAULT_WORD} characters")
    return default
