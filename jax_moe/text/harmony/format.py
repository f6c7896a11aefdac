"""Harmony as a `ChatFormat`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.chat import ChatRequest
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.harmony.turn import turn_grammar
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_moe.text.harmony.renderer import Renderer

_TEMPLATE_VARIABLES = ("model_identity", "builtin_tools")  # Of the published template, beside the effort.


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
        return render(request)

    def grammar(self, request: ChatRequest) -> StructuredOutputsParams | None:
        source = turn_grammar(request)
        return StructuredOutputsParams(grammar=source) if source else None

    def parser(self, request: ChatRequest, params: SamplingParams) -> HarmonyReply:
        has_tools = bool(request.offered_tools or request.template_variables.get("builtin_tools"))
        continues_answer = request.continue_final_message and request.messages[-1].role == "assistant"
        return HarmonyReply(self._tokenizer, params, has_tools=has_tools, continues_answer=continues_answer)
