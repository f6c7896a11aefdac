"""Harmony as a `ChatFormat`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.chat import ChatFormat, ChatRequest, Message
from jax_moe.text.harmony.grammar import turn_grammar
from jax_moe.text.harmony.header import CHANNELS
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.harmony.tokens import CALL, CHANNEL, START
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_moe.text.harmony.renderer import Renderer


class HarmonyFormat(ChatFormat):
    """Chats in harmony. `openai-harmony` renders the prompts, unless a template's `render` is given."""

    reasons_and_calls_tools = True

    def __init__(self, tokenizer: Tokenizer, render: Callable[[ChatRequest], list[int]] | None = None) -> None:
        self._tokenizer = tokenizer
        self._given_render = render

    @functools.cached_property
    def _renderer(self) -> "Renderer":
        from jax_moe.text.harmony.renderer import Renderer  # Only rendering needs `openai-harmony`.

        return Renderer(self._tokenizer)

    def load(self) -> None:
        if self._given_render is None:
            _ = self._renderer

    def render(self, request: ChatRequest) -> list[int]:
        render = self._given_render or self._renderer.render
        shown = without_empty_turns(request.messages, keeps_last=request.continue_final_message)
        return render(dataclasses.replace(request, messages=list(shown.values())))

    def grammar(self, request: ChatRequest) -> StructuredOutputsParams | None:
        return turn_grammar(request)

    def bad_words(self, request: ChatRequest) -> Sequence[Sequence[int]]:
        """Forbid calls if there are no tools to answer them. A grammar could do so too, but would slow every chat."""
        return () if _has_tools(request) else self._signs_of_a_call

    @functools.cached_property
    def _signs_of_a_call(self) -> Sequence[Sequence[int]]:
        """The token that ends a call, and the headers up to the first token of their recipient."""
        headers = [(START, "assistant"), *((CHANNEL, channel) for channel in CHANNELS)]
        return ((CALL,), *((control, *self._tokenizer.encode(f"{name} to")) for control, name in headers))

    def parser(self, request: ChatRequest, params: SamplingParams) -> HarmonyReply:
        continues_answer = request.continue_final_message and request.messages[-1].role == "assistant"
        return HarmonyReply(
            self._tokenizer,
            params,
            has_tools=_has_tools(request),
            has_format=request.answer_format is not None,
            continues_answer=continues_answer,
        )


def _has_tools(request: ChatRequest) -> bool:
    return bool(request.offered_tools or request.template_variables.get("builtin_tools"))


def without_empty_turns(messages: Sequence[Message], keeps_last: bool) -> dict[int, Message]:
    """Leave out the assistant's messages that neither say nor call anything. The rest keep their index.

    As empty answers they would teach the model to give more of those. The reasoning of such a message
    joins the assistant's next one if that follows at once, since some clients send the two apart.
    """
    kept = {}
    thoughts: list[str] = []
    for index, message in enumerate(messages):
        if message.role != "assistant":
            thoughts = []
        elif message.is_empty and not (keeps_last and index == len(messages) - 1):
            thoughts.append(message.reasoning)
            continue
        elif thoughts:
            message = dataclasses.replace(message, reasoning="\n".join(filter(None, [*thoughts, message.reasoning])))
            thoughts = []
        kept[index] = message
    return kept
