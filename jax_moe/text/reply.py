"""A model's reply, read token by token into its parts: reasoning, content and tool calls."""

import abc
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.detokenizer import Detokenizer
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

Kind = Literal["reasoning", "content", "call"]

_CALL_ID = re.compile(r"call_\d+_(\d{1,9})")


@dataclass
class Part:
    kind: Kind
    name: str | None = None  # Of the tool.
    text: str = ""
    positions: list[int] = field(default_factory=list)  # Of its tokens, among the reply's.
    is_preamble: bool = False  # Content that comes ahead of the answer or the call.
    recipient: str | None = None  # The tool's name as the model wrote it, with its namespace.


class Delta(NamedTuple):
    """The text and the tokens that a part has gained since it was last reported."""

    part: Part
    opens: bool  # Whether the part is new.
    text: str
    positions: list[int]


class ReplyParser(abc.ABC):
    """Takes a reply's tokens as they are sampled, and builds its parts."""

    def __init__(self) -> None:
        self.parts: list[Part] = []  # Only the last one can still grow.
        self.stop_string: str | None = None  # Once one is found, the reply takes no more tokens.
        self._reported_parts = 0
        self._reported_characters = 0  # Of the last reported part.
        self._reported_tokens = 0

    @abc.abstractmethod
    def add(self, position: int, token: int) -> None: ...

    @abc.abstractmethod
    def extend(self, position: int, tokens: Sequence[int]) -> None:
        """Add several tokens, from that position on. This is faster than `add`, but finds no stop strings."""

    @abc.abstractmethod
    def close(self, is_cut_off: bool) -> None:
        """End the reply, and release the text that was held back. A reply is cut off if no stop token ended it."""

    def read_whole(self, tokens: Sequence[int], is_cut_off: bool) -> list[Part]:
        """Take all of a reply's tokens at once, and return its parts."""
        self.extend(0, tokens)
        self.close(is_cut_off)
        return self.parts

    def deltas(self) -> list[Delta]:
        """Return what the parts have gained since the last call."""
        deltas = []
        if self._reported_parts:
            last = self.parts[self._reported_parts - 1]
            text, positions = last.text[self._reported_characters :], last.positions[self._reported_tokens :]
            deltas.append(Delta(last, False, text, positions))
        for part in self.parts[self._reported_parts :]:
            deltas.append(Delta(part, True, part.text, list(part.positions)))

        if self.parts:
            self._reported_parts = len(self.parts)
            self._reported_characters = len(self.parts[-1].text)
            self._reported_tokens = len(self.parts[-1].positions)
        return deltas


class Reply(ReplyParser):
    """A reply that is all content."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        super().__init__()
        self._content = Part("content")
        self._detokenizer = Detokenizer(tokenizer, params)
        self.parts.append(self._content)

    def add(self, position: int, token: int) -> None:
        self._content.positions.append(position)
        self._content.text += self._detokenizer.add(position, token)
        self.stop_string = self._detokenizer.stop_string

    def extend(self, position: int, tokens: Sequence[int]) -> None:
        self._content.positions += range(position, position + len(tokens))
        self._content.text += self._detokenizer.extend(tokens)

    def close(self, is_cut_off: bool) -> None:
        self._content.text += self._detokenizer.close()
        self.stop_string = self._detokenizer.stop_string


def joined_text(parts: Sequence[Part], kind: Kind) -> str | None:
    """Join the parts of one kind. The result is None if the reply has none."""
    texts = [part.text for part in parts if part.kind == kind]
    return "\n".join(texts) if texts else None


class ReplyMessage(NamedTuple):
    content: str | None  # None if the reply only calls tools.
    reasoning: str | None
    tool_calls: list[ToolCall]

    def fields(self) -> JsonObject:
        return self._asdict() | {"tool_calls": list(map(asdict, self.tool_calls))}


def message_of(parts: Sequence[Part], number: int) -> ReplyMessage:
    """Gather a reply's parts. `number` goes into the ids of its calls, to tell them from those of other replies."""
    functions = [FunctionCall(part.name, part.text) for part in parts if part.name]
    calls = [ToolCall(f"call_{number}_{index}", function) for index, function in enumerate(functions)]
    content = joined_text(parts, "content")
    return ReplyMessage(content if calls else content or "", joined_text(parts, "reasoning"), calls)


def index_of_call(call_id: str) -> int | None:
    """Return which of its reply's calls has this id, or None if `message_of` did not make the id."""
    found = _CALL_ID.fullmatch(call_id)
    return int(found[1]) if found else None
