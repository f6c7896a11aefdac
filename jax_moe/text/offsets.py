"""Where each token stands in the decoded text."""

import codecs

from jax_moe.text.tokenizer import Tokenizer


class TextOffsets:
    """A token can begin or end inside a character, so the lengths of the tokens' own spellings do not add up."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._skipped = set(tokenizer.control_tokens.values()) if tokenizer.available and skip_special_tokens else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = start  # That are complete.

    def add(self, token: int) -> int:
        """The index of the character that holds its first byte. A token with no text stands where the text ends."""
        is_in_text = self._tokenizer.available and token not in self._skipped
        data = self._tokenizer.token_bytes(token) if is_in_text else b""

        incomplete, _ = self._decoder.getstate()
        begun = len((incomplete + data[:1]).decode(errors="replace"))
        offset = self._characters + (begun - 1 if data else begun)

        self._characters += len(self._decoder.decode(data))
        return offset
