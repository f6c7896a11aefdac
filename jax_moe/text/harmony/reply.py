"""GPT-OSS's reply, read into its reasoning, content and tool calls."""

import re
from collections.abc import Sequence

from jax_moe.text.detokenizer import Detokenizer
from jax_moe.text.harmony.tokens import CALL, CHANNEL, END, FIRST_CONTROL, MESSAGE, RETURN, START
from jax_moe.text.reply import Delta, DeltaTracker, Part
from jax_moe.text.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_ROLE_AND_CONTROL = re.compile(r"^\s*assistant\b|<\|constrain\|>\s*\w*|<\|\w+\|>")
_NOT_TOOLS = ("assistant", "user", "all")
_CONTENT_TYPES = ("json", "code")


class HarmonyReply:
    """What follows `<|start|>assistant`. It takes any tokens at all, and loses no text.

    The parser of `openai-harmony` raises on some headers that GPT-OSS writes, and drops the text after others.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.parts: list[Part] = []
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._stops = stops
        self._tracker = DeltaTracker()
        self._header: list[int] = []
        self._body: Detokenizer | None = None  # Of the last part, while that is open.

    def add(self, position: int, token: int) -> None:
        if token in (START, END, RETURN, CALL):
            self.close()
        elif self._body is None and token == MESSAGE:
            self._open_part(self._take_header())
        elif self._body is None or token == CHANNEL:
            self._close_part()
            self._header.append(token)
        elif token < FIRST_CONTROL:
            self.parts[-1].positions.append(position)
            self._add_text(token)

    def close(self) -> None:
        self._close_part()

        # A header that no `<|message|>` ends has swallowed its message.
        header = self._take_header()
        text = header
        for pattern in (_RECIPIENT, _CHANNEL, _ROLE_AND_CONTROL):
            text = pattern.sub("", text)
        text = text.strip()
        if not text or (_RECIPIENT.search(header) and text in _CONTENT_TYPES):
            return

        self._open_part(header)
        for token in self._tokenizer.encode(text, whole_prompt=False):
            if not self.stop_string:
                self._add_text(token)
        self._close_part()

    def deltas(self) -> list[Delta]:
        return self._tracker.deltas(self.parts)

    def _take_header(self) -> str:
        header = self._tokenizer.decode(self._header, skip_special_tokens=False)
        self._header = []
        return header

    def _open_part(self, header: str) -> None:
        recipient = _RECIPIENT.search(header)
        channels = _CHANNEL.findall(header)
        channel = channels[-1] if channels else None

        if recipient and recipient[1] not in _NOT_TOOLS:
            part = Part("call", recipient[1])
        elif channel == "analysis":
            part = Part("reasoning")
        else:
            part = Part("content")
        self.parts.append(part)

        is_answer = part.kind == "content" and channel != "commentary"
        self._body = Detokenizer(self._tokenizer, self._stops if is_answer else ())

    def _add_text(self, token: int) -> None:
        assert self._body is not None
        self.parts[-1].text += self._body.add(token)
        self.stop_string = self._body.stop_string

    def _close_part(self) -> None:
        if self._body is not None:
            self.parts[-1].text += self._body.close()
            self.stop_string = self._body.stop_string
            self._body = None
