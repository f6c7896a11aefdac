"""What a request asks of the sampler.

An option that the device needs is declared once, here, as a `_column`. The engine, the other ranks and the server all
find it in `COLUMNS`, and `ops/sampling.py` reads it by its name.
"""

import dataclasses
import enum
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_moe.validation import check_integer, check_number

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
GREEDY_BELOW = 1e-5  # A smaller temperature would overflow the logits.


class SamplerTier(enum.IntEnum):
    """How much work the sampler does. A higher tier gives the same tokens as a lower one that is enough."""

    GREEDY = 0
    PLAIN = 1  # Draws at random.
    FILTERED = 2  # Leaves tokens out of the draw.
    FULL = 3  # Changes the logits first.


class Column(NamedTuple):
    """An option that goes to the device, as one number for each row of a step."""

    kind: type[int] | type[float]
    least: float
    most: float
    tier: SamplerTier  # The lowest that applies it.
    off: tuple[float, ...]  # The values with which it does nothing.


def _column(default: float, least: float, most: float, tier: SamplerTier, off: tuple[float, ...] = ()) -> Any:
    column = Column(type(default), least, most, tier, off or (default,))
    return dataclasses.field(default=default, metadata={"column": column})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and defaults follow vLLM's.

    Attributes:
        n: Completions for each prompt.
        temperature: Zero is greedy.
        presence_penalty: Taken from the logit of each token that the completion has had.
        frequency_penalty: The same, for each time that it has had it.
        top_p: Keep the fewest likeliest tokens whose probability adds up to this, after `min_p` and `top_k`.
        top_k: Keep this many likeliest tokens, and any that tie with the last. 0 and -1 keep all.
        min_p: Keep the tokens that are at least this fraction as likely as the likeliest.
        seed: Makes the tokens independent of what else runs. Completion i uses `seed + i`.
        stop: Strings that end the completion, and are cut from its text.
        stop_token_ids: Tokens that end the completion, beside the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        max_tokens: None runs to the context length.
        logprobs: Return each token's log-probability, as the model gives it, and this many likeliest tokens'.
        prompt_logprobs: The same for the prompt's tokens.
        skip_special_tokens: Leave control tokens out of the text.
        include_stop_str_in_output: Keep the stop string, or the stop token, in the text.
        detokenize: Off, the result has tokens but no text.
    """

    n: int = 1
    temperature: float = _column(1.0, 0, sys.float_info.max, SamplerTier.PLAIN, off=(0,))
    presence_penalty: float = _column(0.0, -2, 2, SamplerTier.FULL)
    frequency_penalty: float = _column(0.0, -2, 2, SamplerTier.FULL)
    top_p: float = _column(1.0, math.ulp(0), 1, SamplerTier.FILTERED)
    top_k: int = _column(0, -1, 2**31 - 1, SamplerTier.FILTERED, off=(0, -1))
    min_p: float = _column(0.0, 0, 1, SamplerTier.FILTERED)
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    detokenize: bool = True

    def __post_init__(self) -> None:
        for name, column in COLUMNS.items():
            if column.kind is int:
                check_integer(name, getattr(self, name), int(column.least), int(column.most))
            else:
                check_number(name, getattr(self, name), column.least, column.most)

        check_integer("n", self.n, 1, MAX_CHOICES)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)

        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be strings that are not empty, not {self.stop!r:.80}")
        if stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        object.__setattr__(self, "stop", stop)

        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        for token in self.stop_token_ids or ():
            check_integer("a stop token id", token, 0)

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)


COLUMNS: dict[str, Column] = {
    field.name: field.metadata["column"] for field in dataclasses.fields(SamplingParams) if field.metadata
}


class SamplerVariant(NamedTuple):
    """What a sampler is compiled for."""

    tier: SamplerTier = SamplerTier.GREEDY
    logprobs: bool = False

    @classmethod
    def of(cls, params: SamplingParams) -> "SamplerVariant":
        tiers = {column.tier for name, column in COLUMNS.items() if getattr(params, name) not in column.off}
        if params.temperature < GREEDY_BELOW:  # No filter changes the likeliest token.
            tiers -= {SamplerTier.PLAIN, SamplerTier.FILTERED}
        return cls(max(tiers, default=SamplerTier.GREEDY), params.logprobs is not None)

    @classmethod
    def covering(cls, variants: Sequence["SamplerVariant"]) -> "SamplerVariant":
        """The cheapest one that can do the work of them all."""
        tier = max((variant.tier for variant in variants), default=SamplerTier.GREEDY)
        return cls(tier, any(variant.logprobs for variant in variants))

    def covers(self, other: "SamplerVariant") -> bool:
        return self.tier >= other.tier and self.logprobs >= other.logprobs
