"""A request's tokens as text: decoded as they come, and cut at a stop string."""

import numpy as np
from tokenizers.decoders import DecodeStream

from jax_moe.engine.request import Request
from jax_moe.outputs import CompletionOutput, Logprob
from jax_moe.tokenizer import Tokenizer


class Completion:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request, self._tokenizer = request, tokenizer
        self.text = ""
        self.stop_string: str | None = None
        self._stops = tuple(request.params.stop or ())
        self._stream = DecodeStream(skip_special_tokens=request.params.skip_special_tokens)
        self._released = 0

    def advance(self) -> str:
        """Take the request's newest token. Returns the text that can now be shown, and will not be taken back."""
        request, known = self.request, len(self.text)
        if not self._tokenizer.available:
            return ""
        if request.finish_reason:  # All at once, since the stream holds back a character that was cut off.
            tokens = request.new_tokens[:-1] if request.finish_reason == "stop" else request.new_tokens
            self.text = self._tokenizer.decode(tokens, request.params.skip_special_tokens)
        else:
            self.text += self._tokenizer.decode_step(self._stream, request.tokens[-1])

        found = [(at, stop) for stop in self._stops if (at := self.text.find(stop, max(0, known - len(stop)))) >= 0]
        if found:
            at, self.stop_string = min(found)
            self.text = self.text[:at]
        undecided = 0 if found or request.finish_reason else max(map(len, self._stops), default=1) - 1
        first, self._released = self._released, max(self._released, len(self.text) - undecided)
        return self.text[first : self._released]

    def output(self, index: int) -> CompletionOutput:
        request, tokens = self.request, self.request.new_tokens
        logprobs = None if request.params.logprobs is None else self.decoded(request.logprobs)
        total = None if logprobs is None else sum(each[t].logprob for each, t in zip(logprobs, tokens, strict=True))
        reason = "stop" if self.stop_string else request.finish_reason
        stop_token = tokens[-1] if tokens[-1] in (request.params.stop_token_ids or ()) else None
        routing = np.stack(request.routed_experts) if request.routed_experts else None
        return CompletionOutput(
            index, self.text, tokens, total, logprobs, reason, self.stop_string or stop_token, routing
        )

    def decoded(self, positions: list[dict[int, Logprob]]) -> list[dict[int, Logprob]]:
        if self._tokenizer.available:
            for position in positions:
                for token, logprob in position.items():
                    logprob.decoded_token = self._tokenizer.decode([token], skip_special_tokens=False)
        return positions
