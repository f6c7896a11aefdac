"""The work that the engine and its peer are timed on."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jax_moe.config import ModelConfig


class Speculation(NamedTuple):
    method: str
    drafts: int
    acceptance_length: float | None  # The synthetic tokens from a step that verifies every draft. None is real.


class Setup(NamedTuple):
    """The features that a case needs of its engine. Cases with equal setups share an engine."""

    routed_experts: bool = False
    adapter: bool = False  # Whether the experts have an adapter, unmerged.
    speculation: Speculation | None = None

    @property
    def is_synthetic(self) -> bool:
        """Whether drafts are accepted by chance."""
        return self.speculation is not None and self.speculation.acceptance_length is not None


class Case(NamedTuple):
    requests: int
    prompt: int  # Tokens in the mean prompt, after the system prompt.
    new_tokens: int  # In the mean reply.
    temperature: float = 0.0
    top_p: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured: bool = False  # Whether every request is under a JSON schema.
    cached: bool = False  # Whether the prompts run once before the case is timed.
    system_prompt: int = 0  # Tokens with which all the prompts begin.
    group_size: int = 1  # Requests that have the same prompt.
    prompt_spread: float = 0.0  # The deviation of the logarithm of a prompt's length.
    reply_spread: float = 0.0
    turns: int = 1
    follow_up: int = 0  # Tokens that come after each reply, before the next turn.
    source_code: bool = False  # Whether the prompts are excerpts of held-out source code, and not random tokens.
    batches: int = 1  # Each has other prompts, and runs after the one before. Their times add up.
    runs: int = 1  # The median one counts.
    setup: Setup = Setup()

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1

    @property
    def is_uniform(self) -> bool:
        """Whether the case has one turn, and its requests are all equally long."""
        return self.turns == 1 and not self.prompt_spread and not self.reply_spread

    @property
    def context(self) -> int:
        """The most tokens that a request can have."""
        replies = self.turns * max(self.reply_lengths(turn=0))
        return self.system_prompt + max(self.prompt_lengths()) + replies + (self.turns - 1) * self.follow_up

    def prompt_lengths(self) -> list[int]:
        """Return one length for each group of requests."""
        return _lengths(self.requests // self.group_size, self.prompt, self.prompt_spread, seed=0)

    def reply_lengths(self, turn: int) -> list[int]:
        return _lengths(self.requests, self.new_tokens, self.reply_spread, seed=1 + turn)


def _lengths(count: int, mean: int, spread: float, seed: int) -> list[int]:
    """Return evenly spaced quantiles of a log-normal distribution, in a seeded order."""
    factors = np.exp([spread * NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])
    lengths = np.maximum(1, np.round(mean * factors / factors.mean())).astype(int)
    return np.random.default_rng(seed).permutation(lengths).tolist()


def _with_drafts(method: str, drafts: int, acceptance_length: float | None) -> Setup:
    return Setup(speculation=Speculation(method, drafts, acceptance_length))


def _sweep(sizes: Sequence[int]) -> dict[str, Case]:
    return {f"sweep-{size}": Case(size, 900, 256 if size < 200 else 128, 1.0, cached=True) for size in sizes}


_EAGLE3 = _with_drafts("eagle3", 3, 2.65)  # As published for 20b's head on HumanEval.
_DECODE_1 = Case(1, 900, 512, cached=True)
_DECODE_32 = Case(32, 900, 512, cached=True)
_DECODE_8 = _DECODE_32._replace(requests=8)
_DECODE_64 = _DECODE_32._replace(requests=64)
_DECODE_256 = Case(256, 256, 192, cached=True)
_FULL_LOAD = Case(512, 1024, 1024)
# The replies end with a page, and are short enough that 20b's cache holds 512 different prompts in 80 GB.
_ROLLOUTS = Case(512, 4000, 224, 1.0, cached=True, group_size=16)
# A request stays within the 512 tokens that the trained model has learnt from.
_CODE_1 = Case(1, 256, 256, source_code=True, batches=16)
_CODE = {
    "code-1": _CODE_1,
    "code-1-sampled": _CODE_1._replace(temperature=1.0),
    "code-32": _CODE_1._replace(requests=32, batches=4),
}
_CODE |= {f"{name}-ngram": case._replace(setup=_with_drafts("ngram", 7, None)) for name, case in _CODE.items()}
_SWEEP = _sweep([1, 2, 6, 20, 32, 72, 140, 270, 530, 1000])
_FIRST_TOKEN = {f"first-token-{length}": Case(1, length, 1, 1.0, runs=7) for length in (100, 600, 2200, 9000)}
_TRAFFIC = {
    "decode-8-long": Case(8, 32_000, 256, 1.0, cached=True),
    "prefill": Case(16, 4000, 1, runs=3),
    "long-prompt": Case(1, 100_000, 1),
    "scoring": Case(8, 2000, 1, 1.0, prompt_logprobs=0, runs=3),
    "rollouts": Case(256, 2000, 140, 1.0, logprobs=0, group_size=16, reply_spread=0.8),
    "agents": Case(48, 300, 50, 1.0, system_prompt=12_000, prompt_spread=0.5, reply_spread=0.5, turns=5, follow_up=300),
    "churn": Case(1000, 80, 48, 1.0, prompt_spread=0.6, reply_spread=0.6),
    "conversations": Case(1, 4000, 32, 1.0, prompt_spread=0.3, turns=2, follow_up=64),  # See `filling_cache`.
}

CASES = {
    "decode-1": _DECODE_1,
    "decode-1-sampled": _DECODE_1._replace(temperature=1.0),
    "decode-1-routed": _DECODE_1._replace(temperature=1.0, logprobs=1, setup=Setup(routed_experts=True)),
    "decode-1-eagle3": _DECODE_1._replace(new_tokens=1024, setup=_EAGLE3),
    "decode-1-ngram": _DECODE_1._replace(new_tokens=1024, setup=_with_drafts("ngram", 7, 8)),
    "rejected-eagle3": _DECODE_1._replace(setup=_with_drafts("eagle3", 3, 1)),
    "rejected-ngram": _DECODE_1._replace(setup=_with_drafts("ngram", 7, 1)),
    "decode-8": _DECODE_8,
    "decode-8-eagle3": _DECODE_8._replace(setup=_EAGLE3),
    "decode-32": _DECODE_32,
    "decode-32-sampled": _DECODE_32._replace(temperature=1.0),
    "decode-32-top-p": _DECODE_32._replace(temperature=1.0, top_p=0.95),
    "decode-32-structured": _DECODE_32._replace(temperature=1.0, structured=True),
    "decode-32-routed": _DECODE_32._replace(setup=Setup(routed_experts=True)),
    "decode-32-adapter": _DECODE_32._replace(setup=Setup(adapter=True)),
    "decode-32-eagle3": _DECODE_32._replace(setup=_EAGLE3),
    "decode-64": _DECODE_64,
    "decode-64-eagle3": _DECODE_64._replace(setup=_EAGLE3),
    "decode-256": _DECODE_256,
    "decode-256-sampled": _DECODE_256._replace(temperature=1.0),
    "decode-256-top-p": _DECODE_256._replace(temperature=1.0, top_p=0.95),
    "decode-long": _DECODE_1._replace(prompt=32_000),
    "single": _FULL_LOAD._replace(requests=1),
    "full-load": _FULL_LOAD._replace(requests=1536),
    "full-load-1000": _FULL_LOAD._replace(requests=1000),
    "full-load-512": _FULL_LOAD,
    "full-load-192": _FULL_LOAD._replace(requests=192),
    "full-load-eagle3": _FULL_LOAD._replace(setup=_EAGLE3),
    "full-load-ngram": _FULL_LOAD._replace(setup=_with_drafts("ngram", 7, 1)),
    "rollouts-512": _ROLLOUTS,
    "rollouts-512-unshared": _ROLLOUTS._replace(group_size=1),
    **_CODE,
    **_SWEEP,
    **_FIRST_TOKEN,
    **_TRAFFIC,
}
GROUPS = {
    "code": [*_CODE],
    "sweep": [*_SWEEP],
    "first-token": [*_FIRST_TOKEN],
    "everyday": [*_SWEEP, *_FIRST_TOKEN, *_TRAFFIC],
}
DEFAULT_CASES = ("decode-1", "decode-32", "prefill")

_MOST_RUNNING = 1024  # Neither engine runs more requests at once by default.
_FILLED_SHARE = 0.8  # Of the cache, by the conversations.


def chosen(names: Sequence[str], requests: Sequence[int], max_num_seqs: int | None) -> dict[str, Case]:
    """Return the cases of these names and groups. `requests`, if given, are the sizes of `sweep` and `full-load`."""
    if requests and not {"sweep", "full-load"} & set(names):
        raise ValueError("--requests sets the sizes only of the sweep and full-load cases")
    if len(requests) > 1 and "full-load" in names:
        raise ValueError("the full-load case takes one number of --requests")

    cases: dict[str, Case] = {}
    for name in names:
        if name == "sweep" and requests:
            cases |= _sweep(requests)
        else:
            cases |= {member: CASES[member] for member in GROUPS.get(name, [name])}

    if requests and "full-load" in cases:
        cases["full-load"] = cases["full-load"]._replace(requests=requests[0])
    if churn := cases.get("churn"):  # Prompts join the decodes only while some requests have to wait.
        cases["churn"] = churn._replace(requests=max(churn.requests, 2 * (max_num_seqs or _MOST_RUNNING)))
    return cases


def filling_cache(case: Case, config: ModelConfig, itemsize: int, cache_bytes: int) -> Case:
    """Return the case with as many conversations as fill 80% of a cache, counting only the keys that they can see."""
    tokens = case.prompt + case.turns * case.new_tokens + (case.turns - 1) * case.follow_up
    keys = sum(min(tokens, window or math.inf) for window in config.windows)
    _, key_size, value_size = config.qkv_sizes
    return case._replace(
        requests=max(1, int(_FILLED_SHARE * cache_bytes / (keys * (key_size + value_size) * itemsize)))
    )
