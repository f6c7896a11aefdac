"""A model's reply, read token by token into its parts: reasoning, content and tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jax_moe.text.detokenizer import Detokenizer
from jax_moe.text.tokenizer import Tokenizer

FIRST_CONTROL = 199998
END_OF_TEXT, RETURN, CHANNEL, START, END, MESSAGE, CALL = 199999, 200002, 200005, 200006, 200007, 200008, 200012

Kind = Literal["reasoning", "content", "call"]

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_ROLE_AND_CONTROL = re.compile(r"^\s*assistant\b|<\|constrain\|>\s*\w*|<\|\w+\|>")


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    tokens = tokenizer.control_tokens if tokenizer.available else {}
    return (tokens.get("<|start|>"), tokens.get("<|message|>")) == (START, MESSAGE)


@dataclass
class Part:
    kind: Kind
    name: str | None = None  # Of the tool.
    text: str = ""
    positions: list[int] = field(default_factory=list)  # Of its tokens, among the reply's.


class Delta(NamedTuple):
    """What a part has gained."""

    part: Part
    opens: bool
    text: str
    positions: list[int]


class Reply:
    """Of a model that only answers."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool = True) -> None:
        self.parts = [Part("content")]
        self._stream: Detokenizer | None = Detokenizer(tokenizer, stops, skip_special_tokens)
        self.stop_string: str | None = None
        self._shown: list[tuple[int, int]] = []  # Characters and tokens of each part.

    def add(self, position: int, token: int) -> None:
        assert self._stream is not None
        self.parts[-1].positions.append(position)
        self.parts[-1].text += self._stream.add(token)
        self.stop_string = self._stream.stop_string

    def close(self) -> None:
        if self._stream is not None:
            self.parts[-1].text += self._stream.close()
            self.stop_string, self._stream = self._stream.stop_string, None

    def deltas(self) -> list[Delta]:
        """Since the last call."""
        deltas, known = [], len(self._shown)
        for index in range(max(0, known - 1), len(self.parts)):
            part, (characters, tokens) = self.parts[index], self._shown[index] if index < known else (0, 0)
            self._shown[index : index + 1] = [(len(part.text), len(part.positions))]
            deltas.append(Delta(part, index >= known, part.text[characters:], part.positions[tokens:]))
        return deltas


class HarmonyReply(Reply):
    """What follows `<|start|>assistant`. It takes any tokens at all, and loses no text.

    The parser of `openai-harmony` raises on some headers that GPT-OSS writes, and drops the text after others.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        super().__init__(tokenizer, stops)
        self.parts, self._stream = [], None
        self._tokenizer, self._stops = tokenizer, stops
        self._header: list[int] = []

    def add(self, position: int, token: int) -> None:
        if token in (START, END, RETURN, CALL):
            self.close()
        elif self._stream is None and token == MESSAGE:
            self._begin(self._take_header())
        elif self._stream is None or token == CHANNEL:
            super().close()
            self._header.append(token)
        elif token < FIRST_CONTROL:
            super().add(position, token)

    def close(self) -> None:
        super().close()
        header = self._take_header()
        # A header that no `<|message|>` ends has swallowed its message.
        text = _ROLE_AND_CONTROL.sub("", _CHANNEL.sub("", _RECIPIENT.sub("", header))).strip()
        if text and not (_RECIPIENT.search(header) and text in ("json", "code")):
            self._begin(header)
            for token in self._tokenizer.encode(text, whole_prompt=False):
                if not self.stop_string:
                    super().add(0, token)
            self.parts[-1].positions.clear()
            super().close()

    def _take_header(self) -> str:
        header, self._header = self._header, []
        return self._tokenizer.decode(header, skip_special_tokens=False)

    def _begin(self, header: str) -> None:
        recipient, channels = _RECIPIENT.search(header), _CHANNEL.findall(header)
        if recipient and recipient[1] not in ("assistant", "user", "all"):
            part = Part("call", recipient[1])
        else:
            part = Part("reasoning" if channels[-1:] == ["analysis"] else "content")
        final = part.kind == "content" and channels[-1:] != ["commentary"]
        self.parts.append(part)
        self._stream = Detokenizer(self._tokenizer, self._stops if final else ())
