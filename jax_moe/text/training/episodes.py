"""The tokens that follow a sampled reply.

Rendering an episode again would change its sampled tokens. So the new messages are rendered after a short stand-in
conversation, and what comes after the stand-in's reply is appended to the real tokens.
"""

import dataclasses
import itertools
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, NoReturn

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.text.chat import ChatRequest, Message
from jax_moe.text.harmony import speaks_harmony
from jax_moe.text.harmony.header import BUILTIN_TOOLS, MAX_NAME_LENGTH, builtin_tools
from jax_moe.text.harmony.tokens import END, START
from jax_moe.text.reply import Part
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.text.training.calls import answered_calls, open_calls

_QUESTION = Message("user", "a")
_LONGER_PAST = (Message("user", "b"), Message("assistant", "c"), Message("user", "d"))


class _StandIn(NamedTuple):
    past: Sequence[Message]
    reply: Message | None  # None if the new messages begin with the reply.


class EpisodeExtender:
    """Finds the tokens to append to an episode, for the messages that follow its latest reply.

    Args:
        render: Returns a conversation's tokens.
        has_own_template: Whether a template takes the place of the model's chat format.
    """

    def __init__(
        self, tokenizer: Tokenizer, render: Callable[[ChatRequest], list[int]], has_own_template: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._render = render
        self._is_harmony = speaks_harmony(tokenizer)
        self._uses_template = has_own_template or not self._is_harmony
        self._name = "the given chat template" if has_own_template else f"the chat template of {tokenizer.folder}"

    def new_tokens(self, ids: list[int], request: ChatRequest) -> list[int]:
        """Return the tokens that take `ids` through the request's messages, to the next reply's header."""
        begins_with_reply = request.messages[0].role == "assistant"
        if begins_with_reply != self._awaits_reply(ids, request):
            raise ValueError(
                "token_ids hold the reply already: pass only the messages that follow it"
                if begins_with_reply
                else "token_ids end with a prompt: append the reply's tokens to them first"
            )

        results = _results_of_latest_reply(request.messages)
        calls = open_calls(self._tokenizer, ids) if self._is_harmony else []
        if self._is_harmony:
            calls = answered_calls(calls, results) or calls[:1]
            request = _with_builtin_tools(request, calls)

        def stand_in(past: Sequence[Message], word: str) -> _StandIn:
            return _StandIn(past, None if begins_with_reply else _reply(word, calls, results.values()))

        short = stand_in([_QUESTION], "e")
        tokens = self._from_end_of(short, request)
        if self._uses_template:
            self._check_all_is_shown(short, request)
            if self._from_end_of(stand_in(_LONGER_PAST, "f"), request) != tokens:
                self._refuse("what it writes for a message depends on the earlier ones, of which only tokens are left")
        return tokens if short.reply is None else self._not_yet_written(ids, short.reply, tokens)

    def gives_same_tokens(self, tokens: list[int], ids: list[int], request: ChatRequest) -> bool:
        """Return whether `new_tokens` gives these tokens. A template that fails without a variable gives none."""
        try:
            return self.new_tokens(ids, request) == tokens
        except ValueError:
            return False

    def _awaits_reply(self, ids: list[int], request: ChatRequest) -> bool:
        """Return whether `ids` end with the header of a reply that has not begun."""
        _, header = self._prompt_and_header([_QUESTION], request)
        if not header or ids[-len(header) :] != header:
            return False
        if not self._is_harmony:
            return True

        # Each later message of a reply has that header too, and the reply may have been cut off there.
        earlier = ids[: -len(header)]
        start = max((position for position, token in enumerate(earlier) if token == START), default=0)
        return earlier[start : start + len(header)] != header

    def _from_end_of(self, stand_in: _StandIn, request: ChatRequest) -> list[int]:
        """Render the request's messages, and return the tokens from the last one of the stand-in's reply on."""
        past, reply = stand_in
        prompt, header = self._prompt_and_header(past, request)
        if reply is None:  # Otherwise the header may change, as Granite's loses its `controls` in history.
            prompt += header
        whole = self._rendered([*past, *([reply] if reply else []), *request.messages], request)
        if not self._text(whole).startswith(self._text(prompt)):
            self._refuse("it changes a reply's prompt once these messages follow")

        start = common_length(prompt, whole)
        if reply is None:
            if start < len(prompt):
                self._refuse("a token joins its prompt to message 1, so append that reply's tokens yourself")
            return whole[start:]

        # Harmony ends each call with a token of its own.
        count = max(len(reply.tool_calls), 1) if self._is_harmony else 1
        ends = [position for position in range(start, len(whole)) if whole[position] in self._end_ids(reply)]
        if len(ends) < count:
            self._refuse(
                f"it ends a reply with none of the checkpoint's stop tokens {sorted(self._tokenizer.stop_ids)}"
            )
        return whole[ends[count - 1] :]

    def _check_all_is_shown(self, stand_in: _StandIn, request: ChatRequest) -> None:
        """Refuse a template that drops a message, as one may that knows nothing of tools."""
        secret = secrets.randbelow(10**18)
        shown = [index for index, each in enumerate(request.messages) if each.content or each.role != "assistant"]
        marks = {index: f"{secret}{index:06}" for index in shown}
        marked = [
            dataclasses.replace(message, content=message.content + marks.get(index, ""))
            for index, message in enumerate(request.messages)
        ]
        text = self._text(self._from_end_of(stand_in, dataclasses.replace(request, messages=marked)))
        for index, mark in marks.items():
            if mark not in text:
                self._refuse(f"it does not write message {index + 1} after the reply and its stop token")

    def _not_yet_written(self, ids: list[int], reply: Message, tokens: list[int]) -> list[int]:
        """Drop the start of `tokens`, which ends the reply, if `ids` have it already. A cut-off reply lacks it."""
        end_ids = self._end_ids(reply)
        for count in range(1, min(len(ids), len(tokens)) + 1):
            if ids[-count] in end_ids:  # A separator may have come after it, as in the ids from `encode`.
                return tokens[count:] if ids[len(ids) - count + 1 :] == tokens[1:count] else tokens
        return tokens

    def _end_ids(self, reply: Message) -> frozenset[int]:
        """Return the tokens that can end the reply. In harmony's history, an answer ends with `<|end|>`."""
        stop_ids = self._tokenizer.stop_ids
        return stop_ids | {END} if self._is_harmony and not reply.tool_calls else stop_ids

    def _prompt_and_header(self, messages: Sequence[Message], request: ChatRequest) -> tuple[list[int], list[int]]:
        """Split a prompt where the header of its reply begins."""
        prompt = self._rendered(messages, request)
        bare = self._rendered(messages, dataclasses.replace(request, add_generation_prompt=False))
        length = common_length(prompt, bare)
        return prompt[:length], prompt[length:]

    def _rendered(self, messages: Sequence[Message], request: ChatRequest) -> list[int]:
        return self._render(dataclasses.replace(request, messages=messages))

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._name} cannot extend token ids: {reason}")


def _results_of_latest_reply(messages: Sequence[Message]) -> Mapping[int, Message]:
    """Return the tools' messages that come before any of the assistant's, by their numbers."""
    leading = itertools.takewhile(lambda message: message.role != "assistant", messages)
    return {number: message for number, message in enumerate(leading, 1) if message.role == "tool"}


def _reply(word: str, calls: Sequence[Part], results: Collection[Message]) -> Message:
    """Make a reply with a call for each result. `word` stands for whatever is not known of the real one."""
    names = [(call.name or "")[:MAX_NAME_LENGTH] for call in calls] or [result.name or word for result in results]
    ids = [result.tool_call_id or "" for result in results] or [""]
    made = tuple(ToolCall(call_id, FunctionCall(name, "{}")) for name, call_id in zip(names, ids, strict=False))
    return Message("assistant", "" if made else word, tool_calls=made)


def _with_builtin_tools(request: ChatRequest, calls: Sequence[Part]) -> ChatRequest:
    """Name the built-in tools that were called, whose results have headers of another form."""
    called = [name for call in calls if (name := (call.recipient or "").partition(".")[0]) in BUILTIN_TOOLS]
    if not called:
        return request
    variables = {**request.template_variables, "builtin_tools": sorted({*builtin_tools(request), *called})}
    return dataclasses.replace(request, template_variables=variables)


def common_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
