"""The engine's fixed sizes, and the few shapes to which its steps are padded."""

import bisect
import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from jax_moe.validation import ceil_div

_MOST_VERIFIED = 256  # Tokens in a step with drafts. Beyond that, arithmetic bounds a step, and drafts gain nothing.
_LEAST_SCORED = 256  # Prompt tokens whose logits are computed at once. With fewer, reading the head would bound that.


class Ladder(NamedTuple):
    """The sizes to which a count is padded. After the last, they go on in steps of `stride`."""

    sizes: tuple[int, ...]
    stride: int

    def up_to(self, most: int) -> list[int]:
        every = itertools.chain(self.sizes, itertools.count(self.sizes[-1] + self.stride, self.stride))
        return [*itertools.takewhile(lambda size: size < most, every), most]


# Padding costs only in the dense products and the sampler, and in those only once arithmetic bounds them.
TOKEN_LADDER = Ladder((1, 2, 4, 8, 16, 32, 64, 96, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096), 2048)
REQUEST_LADDER = Ladder((1, 8, 32, 64, 96, 128, 192, 256), 256)
COARSE_LADDER = Ladder((1, 4, 16, 64, 256, 512), 512)  # For a CPU, which compiles slowly.


class Bucket(NamedTuple):
    """The shape of a step. The forward pass is compiled for its tokens, and the sampler for its draws."""

    tokens: int
    requests: int
    drafts: int = 0  # For each request, at most.
    steps: int = 1  # Decode steps in one launch.

    @property
    def draws(self) -> int:
        """Return the tokens that the sampler draws: one for each request, and one more for each draft."""
        return self.requests * (1 + self.drafts)


@dataclass(frozen=True, kw_only=True)
class Limits:
    slots: int  # Requests that can run at once.
    pages: int
    page_size: int
    window: int | None = None  # The widest of the model's sliding windows.
    prompt_tokens: int  # In one step.
    context: int  # One request of this length always fits the pages.
    caches_prefixes: bool = False
    screens_head: bool = False  # Whether memory is set aside for `ops.screen`.
    multi_step: int = 1  # The steps that a few requests take in one launch.
    multi_step_requests: int = 1  # How few.
    ranks: int = 1  # That step together.
    lora_slots: int = 0  # Adapters that one step can use.
    drafts: int = 0  # The most that a request can have in one step.
    token_ladder: Ladder = COARSE_LADDER
    request_ladder: Ladder = COARSE_LADDER

    @property
    def most_verified(self) -> int:
        """Return the number of tokens in the largest step with drafts."""
        return min(self.slots * (1 + self.drafts), _MOST_VERIFIED) if self.drafts else 0

    @functools.cached_property
    def step_tokens(self) -> int:
        return max(self.prompt_tokens, self.slots, self.most_verified)

    @property
    def scored_at_once(self) -> int:
        return min(max(self.slots, _LEAST_SCORED), self.step_tokens)

    @property
    def table_width(self) -> int:
        return ceil_div(self.context, self.page_size)

    @property
    def window_pages(self) -> int:
        """Return the most pages that a decoding request holds for the layers with a window."""
        return ceil_div(self.window - 1, self.page_size) + 2 if self.window else 0

    @functools.cached_property
    def token_sizes(self) -> list[int]:
        return self.token_ladder.up_to(self.step_tokens)

    @functools.cached_property
    def _request_sizes(self) -> list[int]:
        return self.request_ladder.up_to(self.slots)

    def allows_drafts(self, requests: int) -> bool:
        return self.drafts > 0 and self.bucket(requests, requests, has_drafts=True).draws <= _MOST_VERIFIED

    def padded_tokens(self, tokens: int) -> int:
        return _round_up(min(tokens, self.step_tokens), self.token_sizes)

    def bucket(self, tokens: int, requests: int, has_drafts: bool = False, steps: int = 1) -> Bucket:
        """Return the smallest bucket that holds a step."""
        tokens = self.padded_tokens(tokens)
        if steps > 1 and has_drafts:  # Every length of drafts shares one program, since these compile slowly.
            requests = min(self.padded_tokens(requests), self.slots)
            return Bucket(self.padded_tokens(requests * (1 + self.drafts)), requests, self.drafts, steps)
        if steps > 1:  # One program then does all the work, so the sampler needs no sizes of its own.
            return Bucket(tokens, min(tokens, self.slots), steps=steps)
        if has_drafts:  # Each request has several draws, so these are padded less.
            return Bucket(tokens, min(self.padded_tokens(requests), self.slots), self.drafts)
        return Bucket(tokens, _round_up(requests, self._request_sizes))

    def decode_buckets(self, requests: int) -> list[Bucket]:
        """Return buckets that between them have every program that up to this many decodes can need."""
        requests = min(requests, self.slots)
        counts = [count for count in sorted({*self.token_sizes, *self._request_sizes}) if count < requests]
        counts += [requests] if requests else []

        buckets = {self.bucket(count, count) for count in counts}
        for count in filter(self.allows_drafts, counts):
            most = count * (1 + self.drafts)
            buckets.add(self.bucket(most, count, has_drafts=True))
            buckets.update(self.bucket(size, 1) for size in self.token_sizes if size < most)
        return sorted(buckets | set(self.multi_step_buckets(requests)))

    def multi_step_buckets(self, requests: int) -> list[Bucket]:
        counts = range(1, min(requests, self.multi_step_requests, self.slots) + 1) if self.multi_step > 1 else ()
        plain = {self.bucket(count, count, steps=self.multi_step) for count in counts}
        drafting = filter(self.allows_drafts, counts) if self.ranks == 1 else ()
        return sorted(plain | {self.bucket(count, count, True, self.multi_step) for count in drafting})


def _round_up(count: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
