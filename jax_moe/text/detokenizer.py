"""Tokens as text: decoded as they come, and cut at a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.tokenizer import Tokenizer


class Detokenizer:
    """Without a tokenizer, or with `detokenize` off, the text stays empty."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.text = ""
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._params = params
        self._stops = params.stop or ()
        self._stream = DecodeStream(skip_special_tokens=params.skip_special_tokens)
        self._tokens: list[int] = []
        self._may_stop = False
        self._released = 0  # Characters.
        self._held_back = max(map(len, self._stops), default=1) - 1  # Characters that could yet begin a stop string.

    def add(self, position: int, token: int) -> str:
        """`position` is in the whole reply. Returns the text that can now be shown, and will not be taken back."""
        if not (self._tokenizer.available and self._params.detokenize):
            return ""

        self._tokens.append(token)
        self._may_stop = position >= self._params.min_tokens
        new_text = self._stream.step(self._tokenizer.library, token) or ""
        self._update(self.text + new_text)
        return self._release(0 if self.stop_string else self._held_back)

    def extend(self, tokens: Sequence[int]) -> str:
        """Several times faster than `add` for each, but only where there are no stop strings to look for."""
        if not (tokens and self._tokenizer.available and self._params.detokenize):
            return ""

        self._tokens += tokens
        self.text += self._stream.step(self._tokenizer.library, list(tokens)) or ""
        return self._release(0)

    def close(self) -> str:
        """The rest. It is decoded all at once, since the stream holds back a character that was cut off."""
        if self.stop_string or not self._tokens:
            return ""

        self._update(self._tokenizer.decode(self._tokens, self._params.skip_special_tokens))
        return self._release(0)

    def _update(self, text: str) -> None:
        """Take a longer text, up to the first stop string that ends in its new part."""
        found = []
        for stop in self._stops if self._may_stop else ():
            start = text.find(stop, max(0, len(self.text) - len(stop) + 1))
            if start >= 0:
                found.append((start, stop))

        if found:
            start, self.stop_string = min(found)
            kept = len(self.stop_string) if self._params.include_stop_str_in_output else 0
            text = text[: start + kept]
        self.text = text

    def _release(self, held_back: int) -> str:
        start = self._released
        self._released = max(start, len(self.text) - held_back)
        return self.text[start : self._released]
