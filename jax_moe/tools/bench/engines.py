"""The engines that the cases run on, compiled for all their cases at once."""

import dataclasses
import gc
import time
from collections.abc import Sequence

from jax_moe.engine import offline
from jax_moe.engine.engine import Engine
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.sizing import choose_limits
from jax_moe.engine.workload import Workload
from jax_moe.model import Model
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.encoder import Prompt
from jax_moe.text.matcher import Grammars
from jax_moe.tools.bench import structured
from jax_moe.tools.bench.cases import Case
from jax_moe.tools.bench.timing import Arrival, Run

_WARM_PROMPT = 1024


class Engines:
    """One engine that returns routed experts, and one that does not. Only one at a time holds a KV cache."""

    def __init__(self, model: Model, options: EngineOptions, cases: Sequence[Case]) -> None:
        self._model = model
        self.options = options
        self._plain = Engine(model, options, seed=0)
        self._routing: Engine | None = None
        self._uncompiled = [case for case in cases if case.context <= self._plain.limits.context]

    def warm(self, case: Case, workload: Workload | None = None) -> Engine:
        """The case's engine, with every program and CUDA graph that the case needs, or else that `workload` does."""
        context = self._plain.limits.context
        if case.context > context:
            raise ValueError(f"it needs a context of {case.context}, and the KV cache allows {context}")

        engine = self._wake_routing() if case.routed_experts else self._wake_plain()

        alike = [each for each in self._uncompiled if each.routed_experts == case.routed_experts]
        if alike:
            self._uncompiled = [each for each in self._uncompiled if each not in alike]
            engine.compile_for(_workload(engine, alike), progress=True)
            # The first call reads the tokenizer.
            generate(engine, case._replace(requests=1, prompt=min(case.prompt, _WARM_PROMPT), new_tokens=2), "warm")

        engine.warm_up(progress=True, workload=workload or _workload(engine, [case]))
        gc.collect()
        gc.freeze()  # As a server does.
        return engine

    def sleep(self) -> None:
        self._plain.sleep()
        if self._routing:
            self._routing.sleep()

    def _wake_plain(self) -> Engine:
        if self._routing:
            self._routing.sleep()
        self._plain.wake_up()
        return self._plain

    def _wake_routing(self) -> Engine:
        self._plain.sleep()
        if self._routing is None:
            options = dataclasses.replace(self.options, enable_return_routed_experts=True)
            # With a cache of the same shape, the two engines share their forward programs.
            multi_step = choose_limits(self._model, options).multi_step
            limits = dataclasses.replace(self._plain.limits, multi_step=multi_step)
            self._routing = Engine(self._model, options, seed=0, limits=limits)
        self._routing.wake_up()
        return self._routing


def _params(engine: Engine, case: Case) -> SamplingParams:
    if not case.structured:
        return SamplingParams(**case.sampling)

    vocab_size = engine.config.vocab_size
    constraints = engine.constraints
    if not constraints.grammars.tokenizer.available:
        # Only for the masks. As in the other cases, the tokens are not turned into text.
        constraints.grammars = Grammars(structured.seeded_tokenizer(vocab_size, engine.tokenizer.stop_ids), vocab_size)
    constraints.grammars.compile(structured.RECORDS).result()

    bias = None if engine.tokenizer.available else structured.closing_bias(constraints.grammars.tokenizer, vocab_size)
    return SamplingParams(**case.sampling, structured_outputs=structured.RECORDS, logit_bias=bias)


def _workload(engine: Engine, cases: Sequence[Case]) -> Workload:
    """Of cases that run one after another."""
    workloads = [engine.workload([(case.prompt, _params(engine, case))] * case.requests) for case in cases]
    return Workload(
        requests=max(workload.requests for workload in workloads),
        chunks=max(workload.chunks for workload in workloads),
        variants=frozenset(variant for workload in workloads for variant in workload.variants),
    )


def submit(engine: Engine, case: Case, run: str) -> list[int]:
    """Queue the case's requests, for a caller that steps the engine itself. Returns their ids."""
    params = _params(engine, case)
    return [engine.add(prompt, params) for prompt in case.prompts(engine.config.vocab_size, run, engine.ranks.rank)]


def generate(engine: Engine, case: Case, run: str) -> Run:
    """Run the case as `LLM.generate` does."""
    params = _params(engine, case)
    prompts = case.prompts(engine.config.vocab_size, run, engine.ranks.rank)
    jobs = [offline.Job("a prompt", Prompt(None, prompt), params) for prompt in prompts]
    arrivals = []

    def note(request: int, token_ids: list[int], text: str) -> None:
        arrivals.append(Arrival(time.perf_counter() - start, request, len(token_ids)))

    start = time.perf_counter()
    for request, result in offline.generate(engine, jobs, progress=False, on_tokens=note if case.is_decode else None):
        if not case.is_decode:
            note(request, result.outputs[0].token_ids, "")
    return Run(time.perf_counter() - start, arrivals)
