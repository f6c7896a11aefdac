"""A request's results as `LLM` returns them."""

import numpy as np

from jax_moe.engine.request import Request
from jax_moe.outputs import CompletionOutput, Logprob
from jax_moe.text.detokenizer import Detokenizer
from jax_moe.text.tokenizer import Tokenizer


class Completion:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._stream = Detokenizer(tokenizer, request.params.stop or (), request.params.skip_special_tokens)

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

    def advance(self) -> str:
        """Take the request's newest token. Returns the text that can now be shown."""
        reason = self.request.finish_reason
        text = "" if reason == "stop" else self._stream.add(self.request.tokens[-1])
        return text + self._stream.close() if reason else text

    def output(self, index: int) -> CompletionOutput:
        request, tokens = self.request, self.request.new_tokens
        logprobs = None if request.params.logprobs is None else self.decoded(request.logprobs)
        total = None if logprobs is None else sum(each[t].logprob for each, t in zip(logprobs, tokens, strict=True))
        reason = "stop" if self.stop_string else request.finish_reason
        stop_token = tokens[-1] if tokens[-1] in (request.params.stop_token_ids or ()) else None
        routing = np.stack(request.routed_experts) if request.routed_experts else None
        return CompletionOutput(
            index, self._stream.text, tokens, total, logprobs, reason, self.stop_string or stop_token, routing
        )

    def decoded(self, positions: list[dict[int, Logprob]]) -> list[dict[int, Logprob]]:
        if self._tokenizer.available:
            for position in positions:
                for token, logprob in position.items():
                    logprob.decoded_token = self._tokenizer.decode([token], skip_special_tokens=False)
        return positions
