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
        self.error: str | None = None
        self._routing: list[np.ndarray] = []

    @property
    def routed_experts(self) -> np.ndarray | None:
        """The expert ids as [prompt and new tokens but the last, layers, top_k], if the engine returns them."""
        if not self._routing:
            return None
        return np.concatenate(self._routing)[: len(self.prompt) + len(self.token_ids) - 1]

    def add(self, update: Update) -> None:
        """Take an update. If a stop string ends the completion, the caller must abort the engine's request."""
        if not self.token_ids:
            self.prompt_logprobs = update.prompt_logprobs
            self.cached_tokens = update.cached_tokens

        hides_stop_token = update.finish_reason == "stop" and not self.params.include_stop_str_in_output
        read = self._read(update.token_ids[:-1] if hides_stop_token else update.token_ids)
        self.token_ids += update.token_ids[:read] if self.reply.stop_string else update.token_ids

        self.logprobs += update.logprobs[: len(self.token_ids) - len(self.logprobs)]
        self._routing += update.routed_experts

        if update.is_last and not self.reply.stop_string:
            self.reply.close(is_cut_off=update.finish_reason != "stop")

        if self.reply.stop_string:
            self.finish_reason = "stop"
        else:
            self.finish_reason = "error" if update.error else update.finish_reason
            self.error = update.error

    def _read(self, tokens: Sequence[int]) -> int:
        """Give the tokens to the reply, and return how many it took before a stop string ended it."""
        position = len(self.token_ids)
        if not self.params.stop:
            self.reply.extend(position, tokens)
            return len(tokens)

        for index, token in enumerate(tokens):
            self.reply.add(position + index, token)
            if self.reply.stop_string:
                return index + 1
        return len(tokens)
