"""Runs a case through `LLM.generate`, and times it. The same code drives jax-moe and vLLM."""

import gc
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_moe.text.tokenizer import Tokenizer
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.weights.shapes import HELD_OUT

_WARM_SHARE = 8  # The replies of a warm-up are this many times shorter.
_MOST_WARM_TOKENS = 200_000  # Of a warm-up's prompts that are not cached.


def held_out_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the source code that lies beside a trained model's tokenizer, as tokens."""
    path = tokenizer.folder / HELD_OUT
    if not path.is_file():
        raise ValueError(f"{path} is missing: for --model, give the folder of jax-moe bench checkpoint --shape trained")
    return tokenizer.encode(path.read_text(), whole_prompt=False)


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
    source_code: Sequence[int] = ()  # The tokens from which a case on source code takes its prompts.

    def warm_up(self, case: Case) -> None:
        """Compile the case's steps in a run with shorter replies, and cache its prompts if it asks for that."""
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
        """Run the case once. Unless it is cached, each `name` draws other random prompts, which no cache has."""
        # Cached cases of one length share their prompts, so that a sweep computes each only once.
        identity = case.prompt if case.cached else (case, name)
        generator = np.random.default_rng(zlib.crc32(repr((identity, self.rank)).encode()))

        def draw(length: int) -> list[int]:
            return generator.integers(self.vocab_size, size=length).tolist()

        seconds = 0.0
        tokens = found = findable = 0
        for batch in range(case.batches):
            system_prompt = draw(case.system_prompt)
            distinct = self._excerpts(case, batch) if case.source_code else map(draw, case.prompt_lengths())
            prompts = [system_prompt + prompt for prompt in distinct for _ in range(case.group_size)]
            known = sum(map(len, prompts)) if case.cached else 0  # The tokens that the next call could find.

            for turn in range(case.turns):
                elapsed, results = self._generate(case, prompts, case.reply_lengths(turn))
                replies = [list(result.outputs[0].token_ids) for result in results]
                seconds += elapsed
                tokens += sum(map(len, prompts if case.is_prefill else replies))

                if known:
                    found += sum(result.num_cached_tokens for result in results)
                    findable += known

                known = sum(map(len, prompts + replies)) - len(replies)  # A reply's last token never runs.
                prompts = [old + reply + draw(case.follow_up) for old, reply in zip(prompts, replies, strict=True)]
        return Run(seconds, tokens, round(found / findable, 3) if findable else None, results)

    def _excerpts(self, case: Case, batch: int) -> list[list[int]]:
        """Return one batch of evenly spaced excerpts. Drafts depend on the text, so every run gets the same."""
        if len(self.source_code) < case.prompt:
            raise ValueError(f"{HELD_OUT} has {len(self.source_code)} tokens, and a prompt needs {case.prompt}")
        starts = np.linspace(0, len(self.source_code) - case.prompt, case.batches * case.requests, dtype=int)
        return [list(self.source_code[start : start + case.prompt]) for start in starts[batch :: case.batches]]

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
