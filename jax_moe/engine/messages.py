"""What goes into the engine and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec import Struct

from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplingParams

if TYPE_CHECKING:
    import jax

    from jax_moe.model.lora import Site

Factors = tuple["np.ndarray | jax.Array", "np.ndarray | jax.Array"]
PositionLogprobs = dict[int, Logprob]  # The token that stands at a position, and the likeliest ones.


@dataclass(frozen=True, eq=False)
class ServedAdapter:
    """An adapter that a request has chosen. Each rank reads the matrices itself."""

    key: bytes  # No two adapters have the same.
    matrices: dict["Site", Factors]  # Its `a`, and its `b` with the scale.


@dataclass(frozen=True)
class NewRequest:
    """One completion of one prompt."""

    request_id: int
    prompt: Sequence[int]
    params: SamplingParams
    seed: int
    adapter: ServedAdapter | None = None
    cache_salt: str | None = None  # Only requests with the same salt find each other's pages in the prefix cache.
    bad_words: Sequence[Sequence[int]] = ()  # Runs of tokens that the reply must not hold.


class Update(Struct, omit_defaults=True):
    """What a request has gained: any number of tokens. Its first update also brings what is known of the prompt."""

    request_id: int
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" or "length", in its last update.
    error: str | None = None  # Why it has failed. That ends it too.
    is_bad_request: bool = False  # Whether the error lies in the request, and not in the model.
    logprobs: list[PositionLogprobs] = []  # One for each token, if it asked for them.
    prompt_logprobs: list[PositionLogprobs] = []  # From the prompt's second token on.
    cached_tokens: int = 0  # Of the prompt, from the prefix cache.
    queued_seconds: float = 0.0  # How long the request waited in the engine for its first step.
    routed_experts: list[np.ndarray] = []  # Runs of positions: [run, layers, top_k].

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def extend(self, later: "Update") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.routed_experts += later.routed_experts
        self.finish_reason = later.finish_reason
        self.error = later.error
        self.is_bad_request = later.is_bad_request


class Status(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0  # Not those that only the prefix cache holds.
    pages: int = 0
    preemptions: int = 0
    drafts: int = 0  # Runs of draft tokens that were verified: one for each request and step.
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def acceptance_length(self) -> float:
        """Return the mean tokens that a request gets from a step that verifies its drafts."""
        return 1 + self.accepted_tokens / max(self.drafts, 1)


class Balance(NamedTuple):
    """How well one rank's launches are filled."""

    tokens: int = 0
    padding: int = 0  # The other tokens of its buckets.
