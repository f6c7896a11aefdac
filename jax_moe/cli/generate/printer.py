"""Prints results on standard output, in input order."""

import json
import logging
import re
import sys
from collections.abc import Sequence

from jax_moe.cli.generate.result import Result
from jax_moe.text.reply import Part, joined_text

logger = logging.getLogger(__name__)

# A model can emit these, and a terminal would obey them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Printer:
    """Holds each result back until those of all earlier inputs are printed."""

    def __init__(self) -> None:
        self._current = 0  # The first input whose result is not printed yet.
        self._waiting: dict[int, Result] = {}

    def progress(self, index: int, parts: Sequence[Part]) -> None:
        """Take the reply to input `index` as far as it has come. Only a printer that streams needs it."""

    def result(self, index: int, result: Result) -> None:
        self._waiting[index] = result
        while self._current in self._waiting:
            self._print(self._waiting.pop(self._current))
            self._current += 1

    def _print(self, result: Result) -> None:
        """Print nothing, as for results that only go to a file."""


class JsonPrinter(Printer):
    """Prints one object a line."""

    def _print(self, result: Result) -> None:
        print(json.dumps(result.to_json()), flush=True)


class TextPrinter(Printer):
    """Streams the first unfinished input's answer, while later ones wait their turn."""

    def __init__(self, *, with_headings: bool, with_reasoning: bool, has_tokenizer: bool) -> None:
        """`with_reasoning` streams the reasoning too, to standard error."""
        super().__init__()
        self._with_headings = with_headings
        self._with_reasoning = with_reasoning
        self._has_tokenizer = has_tokenizer
        self._shown: int | None = None  # Characters of the current answer; None before its heading.
        self._reasoning_shown = 0
        self._is_in_reasoning = False

    def progress(self, index: int, parts: Sequence[Part]) -> None:
        if index != self._current:
            return
        if self._with_reasoning:
            self._show_reasoning(joined_text(parts, "reasoning") or "")
        self._show(joined_text(parts, "content") or "")

    def _print(self, result: Result) -> None:
        text = result.text if self._has_tokenizer else json.dumps(result.token_ids)
        functions = [call["function"] for call in result.message.get("tool_calls", ())]
        calls = [f"{function['name']}({function['arguments']})" for function in functions]
        self._show("\n".join(filter(None, [text, *calls])) + "\n")
        self._shown = None
        self._reasoning_shown = 0

        if result.finish_reason == "length" and result.message and not (text or calls):
            logger.warning("Reply %d ran out of tokens before its answer: raise --max-tokens", self._current + 1)

    def _show_reasoning(self, reasoning: str) -> None:
        if new_text := reasoning[self._reasoning_shown :]:
            print(_CONTROL_CHARACTERS.sub("", new_text), end="", file=sys.stderr, flush=True)
            self._reasoning_shown = len(reasoning)
            self._is_in_reasoning = True

    def _show(self, text: str) -> None:
        """Print the part of the current answer that is not shown yet."""
        if self._shown is None and self._with_headings:
            print(f"--- {self._current + 1} ---")

        new_text = text[self._shown or 0 :]
        if new_text and self._is_in_reasoning:
            print("\n", file=sys.stderr, flush=True)
            self._is_in_reasoning = False

        if sys.stdout.isatty():
            new_text = _CONTROL_CHARACTERS.sub("", new_text)
        print(new_text, end="", flush=True)
        self._shown = len(text)
