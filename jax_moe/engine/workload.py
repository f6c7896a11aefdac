"""What to compile ahead, so that no request waits for it. Anything else compiles when a step needs it."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.messages import Json
from jax_moe.sampling_params import SamplerTier, SamplerVariant, SamplingParams
from jax_moe.validation import ceil_div


class Workload(NamedTuple):
    requests: int
    chunks: int  # Of all their prompts.
    variants: frozenset[SamplerVariant]
    prompt_logprobs: bool = False

    @classmethod
    def of(cls, prompts: Sequence[tuple[int, SamplingParams]], limits: Limits) -> "Workload":
        """For prompts of these lengths, with these settings."""
        variants = list({SamplerVariant.of(params) for _, params in prompts})
        return cls(
            requests=sum(params.n for _, params in prompts),
            chunks=sum(params.n * ceil_div(length, limits.chunk_size) for length, params in prompts),
            variants=frozenset([*variants, SamplerVariant.covering(variants)]),
        )

    def buckets(self, limits: Limits) -> list[Bucket]:
        buckets = limits.buckets(self.requests, self.chunks)
        if 0 < self.chunks <= limits.chunks and self.requests <= limits.slots:  # The first step takes every prompt.
            return [bucket for bucket in buckets if not bucket.chunks] + [limits.bucket(0, self.chunks)]
        return buckets

    def to_json(self) -> Json:
        return self._asdict() | {"variants": sorted(self.variants)}

    @classmethod
    def from_json(cls, fields: Json) -> "Workload":
        variants = frozenset(SamplerVariant(SamplerTier(tier), logprobs) for tier, logprobs in fields["variants"])
        return cls(fields["requests"], fields["chunks"], variants, fields["prompt_logprobs"])


# Any number of requests, with the common variants and with the one that covers all others.
ANY_WORKLOAD = Workload(
    requests=sys.maxsize,
    chunks=sys.maxsize,
    variants=frozenset(
        [
            SamplerVariant(SamplerTier.GREEDY),
            SamplerVariant(SamplerTier.PLAIN),
            SamplerVariant(SamplerTier.FILTERED),
            SamplerVariant(SamplerTier.FILTERED, logprobs=True),
            SamplerVariant(SamplerTier.FULL, logprobs=True),
        ]
    ),
    prompt_logprobs=True,
)
