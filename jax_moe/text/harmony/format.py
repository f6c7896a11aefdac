"""Harmony as a `ChatFormat`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.chat import ChatRequest
from jax_moe.text.harmony.grammar import turn_grammar
from jax_moe.text.harmony.header import CHANNELS
from jax_moe.text.harmony.history import without_empty_turns
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.harmony.tokens import CALL, CHANNEL, START
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_moe.text.harmony.renderer import Renderer

_TEMPLATE_VARIABLES = ("model_identity", "builtin_tools", "strftime_now")  # As in the published template.


class HarmonyFormat:
    reasons_and_calls_tools = True

    def __init__(self, tokenizer: Tokenizer, render: Callable[[ChatRequest], list[int]] | None = None) -> None:
        """`render` takes the place of `openai-harmony`."""
        self._tokenizer = tokenizer
        self._given_render = render

    @functools.cached_property
    def _renderer(self) -> "Renderer":
        from jax_moe.text.harmony.renderer import Renderer  # Only rendering needs `openai-harmony`.

        return Renderer(self._tokenizer)

    def load(self) -> None:
        if self._given_render is None:
            _ = self._renderer

    def unknown_variables(self, request: ChatRequest) -> set[str]:
        return set() if self._given_render else request.template_variables.keys() - _TEMPLATE_VARIABLES

    def render(self, request: ChatRequest) -> list[int]:
        render = self._given_render or self._renderer.render
        shown = without_empty_turns(request.messages, keeps_last=request.continue_final_message)
        return render(dataclasses.replace(request, messages=list(shown.values())))

    def grammar(self, request: ChatRequest) -> StructuredOutputsParams | None:
        return turn_grammar(request)

    def bad_words(self, request: ChatRequest) -> Sequence[Sequence[int]]:
        """Nobody could answer a call if there are no tools. A grammar would forbid one too, but slow every chat."""
        return () if _has_tools(request) else self._signs_of_a_call

    @functools.cached_property
    def _signs_of_a_call(self) -> Sequence[Sequence[int]]:
        """The token that ends a call, and the headers up to the first token of their recipient."""
        headers = [(START, "assistant"), *((CHANNEL, channel) for channel in CHANNELS)]
        encode = functools.partial(self._tokenizer.encode, whole_prompt=False)
        return ((CALL,), *((control, *encode(f"{name} to")) for control, name in headers))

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
