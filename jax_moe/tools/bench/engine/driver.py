"""Runs a case through `LLM.generate`, and times it. The same code drives jax-moe and vLLM."""

import gc
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_moe.tools.bench.engine.cases import Case

_WARM_SHARE = 8  # The replies of a warm-up are this many times shorter.
_MOST_WARM_TOKENS = 200_000  # Of a warm-up's prompts that are not cached.


class Run(NamedTuple):
    seconds: float  # In `generate`.
    tokens: int  # The new ones, or for a prefill case those of the prompts.
    cached: float | None  # Of the tokens that an earlier call had computed, the share that the cache had.
    results: list[Any]  # Of the last call.


class Speed(NamedTuple):
    run: Run
    steady_tok_per_s: int | None  # After cached prompts: without the time that the first tokens take.

    @property
    def tok_per_s(self) -> int:
        return round(self.run.tokens / self.run.seconds)

    @property
    def milliseconds(self) -> float:
        return round(1e3 * self.run.seconds, 1)


class Driver(NamedTuple):
    llm: Any  # Our `LLM`, or vLLM's.
    sampling_params: Callable[..., object]  # Its `SamplingParams`.
    vocab_size: int
    rank: int = 0

    def warm_up(self, case: Case) -> None:
        """Meet the shapes of the case's steps, in a shorter run. If its prompts are to be cached, cache them."""
        short = case._replace(new_tokens=max(min(2, case.new_tokens), case.new_tokens // _WARM_SHARE))
        if case.cached:
            first_tokens = case._replace(new_tokens=1)
            for each in (first_tokens, short, first_tokens):  # A step's second launch records its CUDA graph.
                self.run(each, "warm")
        else:
            most = _MOST_WARM_TOKENS * case.group_size // case.requests
            self.run(short._replace(prompt=max(1, min(case.prompt, most))), "warm")

        gc.collect()
        gc.freeze()  # As a server does.

    def measure(self, case: Case, attempt: int = 0) -> Speed:
        runs = [self.run(case, f"timed {attempt} {number}") for number in range(case.runs)]
        median = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
        if not case.cached:
            return Speed(median, None)

        decoding = median.seconds - self.run(case._replace(new_tokens=1), "timed").seconds
        return Speed(median, round((median.tokens - case.requests) / decoding) if decoding > 0 else None)

    def run(self, case: Case, name: str) -> Run:
        """Unless the case is cached, each `name` has other prompts, so that none comes from the prefix cache."""
        # Cached cases of one length share their prompts, so that a sweep computes each only once.
        identity = case.prompt if case.cached else (case, name)
        generator = np.random.default_rng(zlib.crc32(repr((identity, self.rank)).encode()))

        def draw(length: int) -> list[int]:
            return generator.integers(self.vocab_size, size=length).tolist()

        system_prompt = draw(case.system_prompt)
        distinct = [system_prompt + draw(length) for length in case.prompt_lengths()]
        prompts = [prompt for prompt in distinct for _ in range(case.group_size)]
        known = sum(map(len, prompts)) if case.cached else 0  # The tokens that the next call could find.

        seconds = 0.0
        tokens = found = findable = 0
        for turn in range(case.turns):
            elapsed, results = self._generate(case, prompts, case.reply_lengths(turn))
            replies = [list(result.outputs[0].token_ids) for result in results]
            seconds += elapsed
            tokens += sum(map(len, prompts if case.is_prefill else replies))

            if known:
                found += sum(result.num_cached_tokens for result in results)
                findable += known

            known = sum(map(len, prompts + replies)) - len(replies)  # A reply's last token never runs.
            prompts = [prompt + reply + draw(case.follow_up) for prompt, reply in zip(prompts, replies, strict=True)]
        return Run(seconds, tokens, round(found / findable, 3) if findable else None, results)

    def _generate(self, case: Case, prompts: list[list[int]], lengths: list[int]) -> tuple[float, list[Any]]:
        settings = {name: getattr(case, name) for name in ("temperature", "top_p", "logprobs", "prompt_logprobs")}
        params = [self.sampling_params(max_tokens=n, ignore_eos=True, detokenize=False, **settings) for n in lengths]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]

        start = time.perf_counter()
        results = self.llm.generate(inputs, params, use_tqdm=False)
        seconds = time.perf_counter() - start

        for result in results:
            if error := getattr(result.outputs[0], "error", None):  # vLLM's results have no such field.
                raise ValueError(f"a request failed: {error}")
        made = sum(len(result.outputs[0].token_ids) for result in results)
        if made != sum(lengths):
            raise ValueError(f"a call made {made} tokens of {sum(lengths)}: the case needs a context of {case.context}")
        return seconds, results
