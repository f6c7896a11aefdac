"""A request's state inside the engine. Nothing outside the engine sees it."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jax_moe.engine.messages import NewRequest, PositionLogprobs
from jax_moe.engine.scheduling.bad_words import BadWords
from jax_moe.engine.scheduling.tokens import Tokens
from jax_moe.sampling_params import SamplerVariant

if TYPE_CHECKING:
    import numpy as np

    from jax_moe.text.grammar.matcher import Matcher

NO_ADAPTER = -1


@dataclass
class PageTable:
    """A running request's pages, by their index in the sequence. The `Allocator` writes this."""

    full: list[int] = field(default_factory=list)  # For the layers with full attention.
    window: dict[int, int] = field(default_factory=dict)  # For the others: only the latest, in order.
    covered: int = 0  # The index up to which the request has had pages of both kinds.
    worth_keeping: set[int] = field(default_factory=set)  # The window's pages that a later request is likely to need.
    published: int = 0
    uploaded: int = 0  # The index up to which the device knows the table. The `Runner` writes this.


@dataclass
class DraftRecord:
    """How a request's drafts have fared. The `DraftPolicy` writes this."""

    accepted: float = 0.0  # Its recent drafts that were accepted.
    rejected: float = 0.0  # Its recent steps that rejected one.
    token_bytes: bytearray = field(default_factory=bytearray)  # Its tokens, as far as they were searched.


@dataclass
class Unsent:
    """Results that wait for the request's next update."""

    cached_tokens: int = 0  # Of the prompt, from the prefix cache.
    queued_seconds: float = 0.0
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)  # From the second token on.
    routing: list["np.ndarray"] = field(default_factory=list)
    routed: int = 0  # Positions whose routing has been read, sent or not.


class Request:
    def __init__(self, new: NewRequest, context: int, eos_ids: frozenset[int]) -> None:
        params = new.params
        self.id = new.request_id
        self.arrived = time.monotonic()
        self.params = params
        self.seed = new.seed % 2**64
        self.adapter = new.adapter
        self.variant = SamplerVariant.of(params)

        self.tokens = Tokens(new)  # As far as the host has seen them.
        self.max_length = min(context, len(new.prompt) + (params.max_tokens or context))
        self.stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else eos_ids)
        self.finish_reason: str | None = None
        self.matcher: Matcher | None = None  # Once its grammar has compiled, if it has one.
        self.bad_words = BadWords(new.bad_words) if new.bad_words else None

        # The scheduler writes these. While steps are in flight, the first two are upper bounds.
        self.computed = 0  # Positions whose keys and values are in the cache.
        self.pending = 0  # Tokens that are sampled, but have not reached the host.
        self.has_run = False
        self.is_stale = False  # Whether they follow a token that was dropped.
        self.decoding = False  # Whether its next input is the token that the device holds at its slot.
        self.slot: int | None = None
        self.lora_slot = NO_ADAPTER

        self.pages = PageTable()
        self.drafts = DraftRecord()
        self.unsent = Unsent()

    @property
    def prompt_length(self) -> int:
        return len(self.tokens.prompt)

    @property
    def is_masked(self) -> bool:
        """Return whether each of the request's tokens needs a mask from the host."""
        return bool(self.matcher or (self.bad_words and self.bad_words.are_masked))

    @property
    def skippable(self) -> int:
        """Return how many positions a cached prefix may cover. The others are needed for a score or a draw."""
        if self.params.prompt_logprobs is not None and not self.tokens.reply:
            return len(self.unsent.prompt_logprobs)
        return len(self.tokens) - 1
