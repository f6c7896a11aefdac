"""One completion's way through the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplingParams


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then the new tokens that the host has seen.
    prompt_length: int
    params: SamplingParams
    seed: int
    max_length: int  # Prompt and new tokens together.
    stop_ids: frozenset[int]

    # The scheduler's, and ahead of the device by the steps in flight.
    computed: int = 0  # Positions whose keys and values are in the cache.
    pending: int = 0  # Tokens that are sampled but have not reached the host.
    decoding: bool = False  # Whether its next input is the token last sampled at its slot.
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # Of its full pages.
    cached: int = 0  # Prompt tokens that came from the prefix cache.

    finish_reason: str | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)  # From the second token on.
    routed_experts: list[Any] = field(default_factory=list)  # An array [layers, top_k] for each position.

    @classmethod
    def new(
        cls, prompt: Sequence[int], params: SamplingParams, seed: int, context: int, eos_ids: frozenset[int]
    ) -> "Request":
        max_length = min(context, len(prompt) + (params.max_tokens or context))
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else eos_ids)
        return cls(list(prompt), len(prompt), params, seed % 2**64, max_length, stop_ids)

    @property
    def skippable(self) -> int:
        """The positions that a cached prefix may cover. The rest must pass the device, to be scored or counted."""
        if self.params.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return (self.prompt_length if self.params.penalised else len(self.tokens)) - 1

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]
