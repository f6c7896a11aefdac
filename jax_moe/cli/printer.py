"""Results on standard output, in input order."""

import abc
import json
import re
import sys

from jax_moe.cli.results import Result
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.harmony import HarmonyReply
from jax_moe.text.tokenizer import Tokenizer

# A model can emit these, and a terminal would obey them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Printer(abc.ABC):
    """Holds each result back until those of all earlier inputs are printed."""

    def __init__(self) -> None:
        self._current = 0  # The first input whose result is not printed yet.
        self._waiting: dict[int, Result] = {}

    def tokens(self, index: int, token_ids: list[int], piece: str) -> None:
        """New tokens of input `index`, and the text that they complete. Only printers that stream need them."""
        return

    def result(self, index: int, result: Result) -> None:
        self._waiting[index] = result
        while self._current in self._waiting:
            self._print(self._waiting.pop(self._current))
            self._current += 1

    @abc.abstractmethod
    def _print(self, result: Result) -> None: ...


class SilentPrinter(Printer):
    """For results that only go to a file."""

    def _print(self, result: Result) -> None:
        pass


class JsonPrinter(Printer):
    """One object a line."""

    def _print(self, result: Result) -> None:
        print(json.dumps(result.to_json()), flush=True)


class TextPrinter(Printer):
    """Streams the first unfinished input's text; later ones wait their turn."""

    def __init__(self, with_headings: bool, has_tokenizer: bool) -> None:
        super().__init__()
        self._with_headings = with_headings
        self._has_tokenizer = has_tokenizer
        self._texts: dict[int, str] = {}
        self._shown: int | None = None  # Characters of the current input's text; None before its heading.

    def tokens(self, index: int, token_ids: list[int], piece: str) -> None:
        self._texts[index] = self._texts.get(index, "") + piece
        if index == self._current:
            self._show(self._texts[index])

    def _print(self, result: Result) -> None:
        text = result.text if self._has_tokenizer else json.dumps(result.token_ids)
        self._show(text + "\n")
        self._texts.pop(self._current, None)
        self._shown = None

    def _show(self, text: str) -> None:
        """Print the part of the current input's text that is not shown yet."""
        if self._shown is None and self._with_headings:
            print(f"--- {self._current + 1} ---")

        new_text = text[self._shown or 0 :]
        if sys.stdout.isatty():
            new_text = _CONTROL_CHARACTERS.sub("", new_text)
        print(new_text, end="", flush=True)
        self._shown = len(text)


class ReplyPrinter(Printer):
    """One harmony reply for a person to read: its reasoning on standard error, and its answer on standard output."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._reply = HarmonyReply(tokenizer, SamplingParams(), has_tools=False)
        self._position = 0

    def tokens(self, index: int, token_ids: list[int], piece: str) -> None:
        for token in token_ids:
            self._reply.add(self._position, token)
            self._position += 1
        self._show()

    def _print(self, result: Result) -> None:
        self._reply.close(is_cut_off=result.finish_reason == "length")
        self._show()
        print()

    def _show(self) -> None:
        for part, opens, text, _ in self._reply.deltas():
            if opens and part is not self._reply.parts[0]:
                print("\n", file=sys.stderr, flush=True)
            file = sys.stdout if part.kind == "content" else sys.stderr
            print(_CONTROL_CHARACTERS.sub("", text), end="", file=file, flush=True)
