"""Results on standard output, in input order."""

import json
import re
import sys
from typing import Any

from jax_moe.text.reply import HarmonyReply
from jax_moe.text.tokenizer import Tokenizer

# A model can emit these, and a terminal would obey them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class JsonPrinter:
    """One object a line."""

    def __init__(self) -> None:
        self._current = 0
        self._finished: dict[int, dict[str, Any]] = {}

    def token(self, index: int, token: int, piece: str) -> None:
        """A token of a result that is still being generated."""

    def result(self, index: int, result: dict[str, Any]) -> None:
        self._finished[index] = result
        while self._current in self._finished:
            self._print(self._finished.pop(self._current))
            self._current += 1

    def _print(self, result: dict[str, Any]) -> None:
        print(json.dumps(result), flush=True)


class TextPrinter(JsonPrinter):
    """Streams the first unfinished input's text; later ones wait their turn."""

    def __init__(self, several: bool, has_tokenizer: bool) -> None:
        super().__init__()
        self._several, self._has_tokenizer = several, has_tokenizer
        self._texts: dict[int, str] = {}
        self._shown: int | None = None  # Characters of the current input's text; None before its heading.

    def token(self, index: int, token: int, piece: str) -> None:
        self._texts[index] = self._texts.get(index, "") + piece
        if index == self._current:
            self._show(self._texts[index])

    def _print(self, result: dict[str, Any]) -> None:
        self._show((result["text"] if self._has_tokenizer else json.dumps(result["token_ids"])) + "\n")
        self._texts.pop(self._current, None)
        self._shown = None

    def _show(self, text: str) -> None:
        if self._shown is None and self._several:
            print(f"--- {self._current + 1} ---")
        new = text[self._shown or 0 :]
        print(_CONTROL_CHARACTERS.sub("", new) if sys.stdout.isatty() else new, end="", flush=True)
        self._shown = len(text)


class ReplyPrinter(JsonPrinter):
    """One GPT-OSS reply for a person to read: its reasoning on standard error, and its answer on standard output."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._reply, self._fed = HarmonyReply(tokenizer, ()), 0

    def token(self, index: int, token: int, piece: str) -> None:
        self._reply.add(self._fed, token)
        self._fed += 1
        self._show()

    def _print(self, result: dict[str, Any]) -> None:
        self._reply.close()
        self._show()
        print()

    def _show(self) -> None:
        for part, opens, text, _ in self._reply.deltas():
            if opens and part is not self._reply.parts[0]:
                print("\n", file=sys.stderr, flush=True)
            file = sys.stdout if part.kind == "content" else sys.stderr
            print(_CONTROL_CHARACTERS.sub("", text), end="", file=file, flush=True)
