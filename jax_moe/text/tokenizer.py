"""Text to tokens and back. Text never becomes a control token, unless that is asked for."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers.decoders import ByteLevel

from jax_moe.textfile import JsonObject, parse_object, read_text

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
)
_MAX_BYTES = 256 << 20
_LONG_TEXT = 2000  # Characters.
_MATCHES_NOTHING = "(?!)"

# A byte-level vocabulary writes each byte that is not printable as a letter from U+0100 on.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_OF_LETTER = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))


class Spelling(NamedTuple):
    """Where a text spells a control token."""

    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer files, which may be absent.

    It is a static part of the model's pytree, so equal files compare equal and share compiled functions.
    """

    stop_ids: frozenset[int]
    digest: str
    folder: Path = field(compare=False)
    files: dict[str, str] = field(compare=False, repr=False)

    @classmethod
    def read(cls, folder: Path, stop_ids: frozenset[int]) -> Tokenizer:
        files = {name: read_text(folder / name, _MAX_BYTES) for name in _FILES if (folder / name).is_file()}
        digest = hashlib.sha256("\0".join(files.values()).encode()).hexdigest()
        return cls(stop_ids, digest, folder, files)

    def __reduce__(self) -> tuple[type[Tokenizer], tuple[object, ...]]:
        """Pickle only the files. The library's own pickle forgets that text must not become control tokens."""
        return type(self), (self.stop_ids, self.digest, self.folder, self.files)

    @property
    def available(self) -> bool:
        return "tokenizer.json" in self.files

    def require(self) -> None:
        if not self.available:
            raise ValueError(f"{self.folder} has no tokenizer.json, so a prompt must be token ids, not text")

    @functools.cached_property
    def library(self) -> tokenizers.Tokenizer:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True  # That is, encode their spelling like any other text.
        return tokenizer

    @functools.cached_property
    def library_that_parses_control_tokens(self) -> tokenizers.Tokenizer:
        return self._load()

    def _load(self) -> tokenizers.Tokenizer:
        self.require()
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"])
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{self.folder / 'tokenizer.json'} is not a tokenizer: {error}") from None

        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self.library.get_added_tokens_decoder()

    @functools.cached_property
    def control_tokens(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in self._added_tokens.items() if token.special}

    @functools.cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """A pattern that matches the spelling of a control token, the longest that fits."""
        spellings = sorted(self.control_tokens, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, spellings)) or _MATCHES_NOTHING
        return re.compile(f"({alternatives})")

    def settings(self, name: str) -> JsonObject:
        return parse_object(self.files.get(name, "{}"), self.folder / name)

    def encode(self, text: str, *, whole_prompt: bool = False, parse_control_tokens: bool = False) -> list[int]:
        """Return the text's tokens. A whole prompt also gets those that go around one, such as a start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text has a lone surrogate at character {error.start}") from None

        library = self.library_that_parses_control_tokens if parse_control_tokens else self.library
        if len(text) > _LONG_TEXT:  # Only the call for batches lets other threads run.
            return library.encode_batch_fast([text], add_special_tokens=whole_prompt)[0].ids
        return library.encode(text, add_special_tokens=whole_prompt).ids

    def encode_with_control_tokens(self, text: str, spellings: Sequence[Spelling]) -> list[int]:
        """Return the text's tokens. Only `spellings`, which must be in order, become control tokens."""
        ids: list[int] = []
        start = 0
        for spelling in spellings:
            token = self.control_tokens[spelling.text]
            before = text[start : spelling.start]
            start = spelling.end

            # A token can be declared to take in the spaces beside it.
            if self._added_tokens[token].lstrip:
                before = before.rstrip()
            if self._added_tokens[token].rstrip:
                while text[start : start + 1].isspace():
                    start += 1

            ids += self.encode(before)
            ids.append(token)
        return ids + self.encode(text[start:])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self.library.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which can be a part of a character. An id that the tokenizer lacks has none."""
        if isinstance(self.library.decoder, ByteLevel) and token not in self._added_tokens:
            letters = self.library.id_to_token(token) or ""
            return letters.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
        return self.decode([token], skip_special_tokens=False).encode()
