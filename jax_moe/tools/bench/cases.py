"""The requests that the engine and its peer are timed on."""

import zlib
from typing import NamedTuple, TypedDict

import numpy as np


class Sampling(TypedDict):
    """Arguments that mean the same to our `SamplingParams` and to vLLM's."""

    max_tokens: int
    temperature: float
    top_p: float
    logprobs: int | None
    ignore_eos: bool


class Speculation(NamedTuple):
    method: str
    drafts: int
    acceptance_length: float  # Synthetic: the tokens from a step that verifies all the drafts.


class Case(NamedTuple):
    requests: int
    prompt: int  # Tokens in each.
    new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    logprobs: int | None = None
    routed_experts: bool = False
    structured: bool = False  # Whether every request is under a JSON schema.
    adapter: bool = False  # Whether the experts have an adapter, unmerged.
    speculation: Speculation | None = None
    whole_call: bool = False  # Whether the prompts' time counts against the new tokens.

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1

    @property
    def is_decode(self) -> bool:
        return not self.is_prefill and not self.whole_call

    @property
    def context(self) -> int:
        return self.prompt + self.new_tokens

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            logprobs=self.logprobs,
            ignore_eos=True,
        )

    def prompts(self, vocab_size: int, run: str, rank: int = 0) -> list[list[int]]:
        """Each case, run and rank has its own, so that none comes from the prefix cache."""
        seed = zlib.crc32(repr((tuple(self), run, rank)).encode())
        return np.random.default_rng(seed).integers(0, vocab_size, (self.requests, self.prompt)).tolist()


_EAGLE3 = Speculation("eagle3", 3, 2.65)  # As published for 20b's head on HumanEval.
_NGRAM = Speculation("ngram", 7, 8)

CASES = {
    "decode-1": Case(1, 900, 512),
    "decode-1-sampled": Case(1, 900, 512, temperature=1.0),
    "decode-1-routed": Case(1, 900, 512, temperature=1.0, logprobs=1, routed_experts=True),
    "decode-1-eagle3": Case(1, 900, 1024, speculation=_EAGLE3),
    "decode-1-ngram": Case(1, 900, 1024, speculation=_NGRAM),
    "rejected-eagle3": Case(1, 900, 512, speculation=_EAGLE3._replace(acceptance_length=1)),
    "rejected-ngram": Case(1, 900, 512, speculation=_NGRAM._replace(acceptance_length=1)),
    "decode-32": Case(32, 900, 512),
    "decode-32-sampled": Case(32, 900, 512, temperature=1.0),
    "decode-32-top-p": Case(32, 900, 512, temperature=1.0, top_p=0.95),
    "decode-32-structured": Case(32, 900, 512, temperature=1.0, structured=True),
    "decode-32-adapter": Case(32, 900, 512, adapter=True),
    "decode-32-eagle3": Case(32, 900, 512, speculation=_EAGLE3),
    "decode-256": Case(256, 256, 192),
    "decode-256-sampled": Case(256, 256, 192, temperature=1.0),
    "decode-256-top-p": Case(256, 256, 192, temperature=1.0, top_p=0.95),
    "decode-long": Case(1, 32_000, 512),
    "prefill": Case(16, 4000, 1),
    "long-prompt": Case(1, 100_000, 1),
    "single": Case(1, 1024, 1024, whole_call=True),
    "full-load": Case(1536, 1024, 1024, whole_call=True),
    "full-load-512": Case(512, 1024, 1024, whole_call=True),
    "full-load-192": Case(192, 1024, 1024, whole_call=True),
    "full-load-eagle3": Case(512, 1024, 1024, speculation=_EAGLE3, whole_call=True),
    "full-load-ngram": Case(512, 1024, 1024, speculation=_NGRAM._replace(acceptance_length=1), whole_call=True),
    "own-loop": Case(1, 900, 512),
    "mixed": Case(600, 4000, 500),
}
DEFAULT_CASES = ("decode-1", "decode-32", "prefill")
READY = "ready"  # The case that starts a server, and sends it no request.
SPECIAL_CASES = ("own-loop", "mixed", READY)  # Each has a loop of its own, and so has no peer and no profile.
