"""Harmony as a `ChatFormat`."""

import functools
from typing import TYPE_CHECKING

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.chat import ChatRequest
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_moe.text.harmony.renderer import Renderer


class HarmonyFormat:
    reasons_and_calls_tools = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _renderer(self) -> "Renderer":
        from jax_moe.text.harmony.renderer import Renderer  # Only rendering needs `openai-harmony`.

        return Renderer(self._tokenizer)

    def load(self) -> None:
        _ = self._renderer

    def render(self, request: ChatRequest) -> list[int]:
        return self._renderer.render(request)

    def parser(self, params: SamplingParams) -> HarmonyReply:
        return HarmonyReply(self._tokenizer, params.stop or ())
