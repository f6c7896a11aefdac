"""One completion as its caller sees it: the engine's updates added up, read as text, and cut at a stop string."""

from collections.abc import Sequence

import numpy as np

from jax_moe.engine.messages import PositionLogprobs, Update
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.reply import ReplyParser


class Completion:
    def __init__(self, index: int, prompt: Sequence[int], params: SamplingParams, reply: ReplyParser) -> None:
        self.index = index  # Among the completions that were asked for together.
        self.prompt = prompt
        self.params = params
        self.reply = reply

        self.token_ids: list[int] = []
        self.logprobs: list[PositionLogprobs] = []
        self.prompt_logprobs: list[PositionLogprobs] = []  # From the second token on.
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._routing: list[np.ndarray] = []

    @property
    def routed_experts(self) -> np.ndarray | None:
        """[prompt and new tokens but the last, layers, top_k], if the engine returns them."""
        if not self._routing:
            return None
        return np.concatenate(self._routing)[: len(self.prompt) + len(self.token_ids) - 1]

    def add(self, update: Update) -> None:
        """The engine knows nothing of stop strings: if one ends the completion, the caller must abort its request."""
        if not self.token_ids:
            self.prompt_logprobs = update.prompt_logprobs
            self.cached_tokens = update.cached_tokens

        for count, token in enumerate(update.token_ids, 1):
            is_stop_token = update.finish_reason == "stop" and count == len(update.token_ids)
            if not is_stop_token:
                self.reply.add(len(self.token_ids), token)
            self.token_ids.append(token)
            if self.reply.stop_string:
                break

        self.logprobs += update.logprobs[: len(self.token_ids) - len(self.logprobs)]
        self._routing += update.routed_experts

        if update.finish_reason and not self.reply.stop_string:
            self.reply.close()
        self.finish_reason = "stop" if self.reply.stop_string else update.finish_reason
