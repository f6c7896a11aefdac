"""From tokens to text: decoding them as they come, cutting at a stop string, and finding each token's offset."""

import codecs
from collections.abc import Sequence

from tokenizers.decoders import ByteLevel

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # What a character that is cut off decodes to.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class _Stream:
    """Decodes a few tokens at a time. The library's own stream decodes a run of stray bytes again for each of them."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._library = tokenizer.library
        self._skipped = tokenizer.control_tokens if skip_special_tokens else {}
        self._is_byte_level = isinstance(self._library.decoder, ByteLevel)  # Then only a cut character needs context.
        self._window: list[int] = []  # A token's text can depend on the tokens before it.
        self._shown = 0  # The characters of the window's text that were returned already.
        self._context = 0  # The window's tokens that came before the last text was returned.
        self._waits = 0  # Calls in a row whose text has ended in a replacement character.

    def add(self, tokens: Sequence[int]) -> str:
        """Return the new text, up to a character that may still be incomplete."""
        if self._is_byte_level and not self._waits:
            text = self._library.decode(tokens, skip_special_tokens=bool(self._skipped))
            if not text.endswith(_REPLACEMENT):
                return text

        spellings = zip(tokens, map(self._library.id_to_token, tokens), strict=True)
        tokens = [token for token, spelling in spellings if spelling is not None and spelling not in self._skipped]
        if not tokens:
            return ""

        self._window += tokens
        text = self._decode()
        held = int(text.endswith(_REPLACEMENT))
        self._waits = self._waits + 1 if held else 0
        if 0 < self._waits < _LONGEST_CHARACTER:
            return ""

        new_text = text[self._shown : len(text) - held]
        self._window = self._window[-_LONGEST_CHARACTER if held else self._context :]
        self._context = len(self._window)
        self._shown = len(self._decode()) - held
        return new_text

    def rest(self) -> str:
        return self._decode()[self._shown :]

    def _decode(self) -> str:
        return self._library.decode(self._window, skip_special_tokens=False)


class Detokenizer:
    """Decodes a reply up to its first stop string. Without a tokenizer or `detokenize`, the text stays empty."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, heeds_stop_strings: bool = True) -> None:
        self.stop_string: str | None = None
        self._params = params
        self._stops = (params.stop or ()) if heeds_stop_strings else ()
        has_text = tokenizer.available and params.detokenize
        self._stream = _Stream(tokenizer, params.skip_special_tokens) if has_text else None
        self._may_stop = False
        self._unreleased = ""
        self._held_back = max(map(len, self._stops), default=1) - 1  # Characters that could yet begin a stop string.

    def add(self, position: int, token: int) -> str:
        """Take the token at that position of the reply. Return the text that can now be shown for good."""
        self._may_stop = position >= self._params.min_tokens
        return self._release(self._stream.add([token]), self._held_back) if self._stream else ""

    def extend(self, tokens: Sequence[int]) -> str:
        """Decode several tokens at once. This is several times faster than `add`, but finds no stop strings."""
        return self._stream.add(tokens) if self._stream else ""

    def close(self) -> str:
        """Return the text that was held back."""
        return self._release(self._stream.rest(), 0) if self._stream and not self.stop_string else ""

    def _release(self, new_text: str, held_back: int) -> str:
        """Return the text up to the first stop string that ends in `new_text`, or else all but its last characters."""
        text = self._unreleased + new_text
        found = []
        for stop in self._stops if self._may_stop else ():
            start = text.find(stop, max(0, len(self._unreleased) - len(stop) + 1))
            if start >= 0:
                found.append((start, stop))

        end = max(0, len(text) - held_back)
        if found:
            start, self.stop_string = min(found)
            end = start + (len(self.stop_string) if self._params.include_stop_str_in_output else 0)
        self._unreleased = text[end:]
        return text[:end]


class TextOffsets:
    """Finds where each token stands in the decoded text, even one that begins or ends inside a character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._skipped = set(tokenizer.control_tokens.values()) if tokenizer.available and skip_special_tokens else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = start  # The number of complete characters so far.

    def add(self, token: int) -> int:
        """Return the index of the character with the token's first byte, or the text's length if it has no bytes."""
        is_in_text = self._tokenizer.available and token not in self._skipped
        data = self._tokenizer.token_bytes(token) if is_in_text else b""

        incomplete, _ = self._decoder.getstate()
        begun = len((incomplete + data[:1]).decode(errors="replace"))
        offset = self._characters + (begun - 1 if data else begun)

        self._characters += len(self._decoder.decode(data))
        return offset
