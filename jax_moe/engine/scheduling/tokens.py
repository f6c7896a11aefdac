"""A request's tokens, and the digests by which the prefix cache knows their pages."""

import hashlib
from array import array
from collections.abc import Sequence

from jax_moe.engine.messages import NewRequest


class Tokens:
    """A prompt and the reply so far. The completions of one prompt share it, so it is never copied or changed."""

    def __init__(self, new: NewRequest) -> None:
        self.prompt = new.prompt
        self.reply: list[int] = []
        # Pages are shared only within a scope. An adapter changes every key and value, and a salt keeps users apart.
        self.scope = hashlib.sha256(ascii((new.adapter and new.adapter.key, new.cache_salt)).encode()).digest()
        self.digests: list[bytes] = []  # Of the full pages, as far as a `PageHasher` has come.

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)

    def between(self, start: int, end: int) -> list[int]:
        known = len(self.prompt)
        return [*self.prompt[start:end], *self.reply[max(start - known, 0) : max(end - known, 0)]]

    def last(self, count: int) -> list[int]:
        return self.between(max(len(self) - count, 0), len(self))


class PageHasher:
    """Computes each page's digest, which covers the scope and every token up to the page's end."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._latest: Tokens | None = None

    def digests(self, tokens: Tokens) -> Sequence[bytes]:
        """Return a digest for each full page."""
        size = self._page_size
        if not tokens.digests:
            # A prompt's completions come one after another, and only the first hashes it.
            latest = self._latest
            if latest and latest.prompt is tokens.prompt and latest.scope == tokens.scope:
                tokens.digests = latest.digests[: len(tokens.prompt) // size]
            self._latest = tokens

        digests = tokens.digests
        for start in range(len(digests) * size, len(tokens) - size + 1, size):
            before = digests[-1] if digests else tokens.scope
            digests.append(hashlib.sha256(before + array("i", tokens.between(start, start + size))).digest())
        return digests
