"""Tokens as text: decoded as they come, and cut at a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from jax_moe.text.tokenizer import Tokenizer


class Detokenizer:
    """Without a tokenizer, the text stays empty."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), skip_special_tokens: bool = True) -> None:
        self.text = ""
        self.stop_string: str | None = None
        self._tokenizer, self._stops, self._skip = tokenizer, stops, skip_special_tokens
        self._stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._tokens: list[int] = []
        self._released = 0

    def add(self, token: int) -> str:
        """Returns the text that can now be shown, and will not be taken back."""
        if not self._tokenizer.available:
            return ""
        self._tokens.append(token)
        undecided = max(map(len, self._stops), default=1) - 1
        return self._release(self.text + (self._stream.step(self._tokenizer.library, token) or ""), undecided)

    def close(self) -> str:
        """The rest. It is decoded all at once, since the stream holds back a character that was cut off."""
        if self.stop_string or not self._tokens:
            return ""
        return self._release(self._tokenizer.decode(self._tokens, self._skip), 0)

    def _release(self, text: str, undecided: int) -> str:
        known, self.text = len(self.text), text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop, max(0, known - len(stop)))) >= 0]:
            at, self.stop_string = min(found)
            self.text, undecided = text[:at], 0
        first, self._released = self._released, max(self._released, len(self.text) - undecided)
        return self.text[first : self._released]
