"""Runs the cases through our `LLM`, and reports each beside its floor and its peer."""

import functools
import gc
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from bridge.interop.custom_call import PYTHON_CALL_EVENT
from jax_moe import LLM, SamplingParams
from jax_moe.distributed.ranks import ranks_of
from jax_moe.engine.messages import Status
from jax_moe.engine.options import USER_OPTIONS, EngineOptions
from jax_moe.engine.sizing import cache_dtype
from jax_moe.model import Model, lora
from jax_moe.outputs import RequestOutput
from jax_moe.tools.bench import floor
from jax_moe.tools.bench.engine import speculation, structured
from jax_moe.tools.bench.engine.cases import Case, Setup
from jax_moe.tools.bench.engine.driver import Driver, held_out_tokens
from jax_moe.tools.bench.engine.events import COMPILE_EVENT, counting_events
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.profile import engine_step
from jax_moe.tools.bench.rows import EngineRow, Row, or_failure
from jax_moe.tools.bench.training.cases import RANK
from jax_moe.tools.lossy import lossy_settings

_ADAPTER_GAIN = 0.1  # The size of what an adapter adds, for an input of size 1.
_ATTEMPTS = 2  # A run that had to compile is timed once more.


@dataclass(frozen=True, kw_only=True)
class Settings:
    cases: Mapping[str, Case]
    options: EngineOptions
    times: bool
    profiles: bool
    lists_all_kernels: bool
    peer_speeds: Mapping[str, int]  # Tokens a second, by the case's name.


def rows(model: Model, seeded: bool, ceilings: Ceilings, settings: Settings) -> Iterator[Row]:
    """Yield the cases' rows. On a mesh, each rank has prompts of its own, and the figures are one rank's."""
    suite = _Suite(model, seeded, ceilings, settings)
    setups = [case.setup for case in settings.cases.values()]
    cases = sorted(settings.cases.items(), key=lambda named: setups.index(named[1].setup))

    jobs = []
    if settings.times:
        jobs += [(name, suite.timed(name, case)) for name, case in cases]
    if settings.profiles:  # Last, since launches can stay slower once the profiler has started.
        jobs += [(name, suite.profiled(name, case)) for name, case in cases]

    for name, rows_of_case in jobs:
        # A rank that went on to the next case would be out of step with the others.
        yield from rows_of_case if model.mesh else or_failure(name, rows_of_case)


class _Suite:
    """Times and profiles cases on one model. It starts a new engine whenever a case has another setup."""

    def __init__(self, model: Model, seeded: bool, ceilings: Ceilings, settings: Settings) -> None:
        self._model = model
        self._seeded = seeded
        self._ceilings = ceilings
        self._settings = settings
        self._ranks = ranks_of(model.mesh)
        self._llms: dict[Setup, LLM] = {}  # One at most, since its cache takes all the free memory.

        self._closing_bias = None
        if any(case.structured for case in settings.cases.values()) and not model.tokenizer.available:
            model.tokenizer = structured.seeded_tokenizer(model.config.vocab_size, model.tokenizer.stop_ids)
            self._closing_bias = structured.closing_bias(model.tokenizer, model.config.vocab_size)

    def timed(self, name: str, case: Case) -> Iterator[Row]:
        driver = self._driver(case)
        driver.warm_up(case)
        if not case.is_uniform or case.setup.speculation:
            # Such a case meets steps of any size. A server and the peer record those graphs as they start.
            engine = driver.llm._engine
            params = SamplingParams(temperature=case.temperature, logprobs=case.logprobs)
            engine.warm_up(progress=False, workload=engine.workload([(case.context, params)] * case.requests))
        for attempt in range(_ATTEMPTS):
            before = driver.llm._engine.status
            with counting_events() as events:
                speed = driver.measure(case, attempt)
            if self._ranks.all_max(events[COMPILE_EVENT]) == (0,):
                break

        options = self._settings.options
        during = Status(*map(operator.sub, driver.llm._engine.status, before))
        cache_itemsize = cache_dtype(self._model, options).itemsize
        weight_bytes = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(self._model))
        row = EngineRow(
            case=name,
            requests=case.requests,
            tok_per_s=speed.tok_per_s,
            steady_tok_per_s=speed.steady_tok_per_s,
            floor_tok_per_s=floor.tokens_per_second(self._model, self._ceilings, case, cache_itemsize),
            ms=speed.milliseconds,
            cached=speed.run.cached,
            preemptions=during.preemptions,
            compiles=events[COMPILE_EVENT],
            python_calls=events[PYTHON_CALL_EVENT],
            experts=self._model.config.num_experts,
            ranks=self._ranks.size,
            weights_GB=round(weight_bytes / 1e9, 2),
            weights="seeded" if self._seeded else "trained",
            lossy=" ".join(lossy_settings(options)) or None,
        )

        if case.setup.routed_experts:
            row["experts_used"] = round(experts_used(speed.run.results), 1)
            row["even_routing"] = round(floor.evenly_routed(self._model.config, case.requests), 1)
        if case.setup.speculation or options.speculative_config:
            row["acceptance"] = "synthetic" if case.setup.is_synthetic else "real"
            row["acceptance_length"] = round(during.acceptance_length, 2)
            row["drafts"] = during.drafts
        if peer_speed := self._settings.peer_speeds.get(name):
            row["peer_tok_per_s"] = peer_speed
            row["ratio"] = round(speed.tok_per_s / peer_speed, 2)
        yield row

    def profiled(self, name: str, case: Case) -> Iterator[Row]:
        layers = self._model.config.num_layers
        yield from engine_step.rows(self._driver(case), name, case, layers, self._settings.lists_all_kernels)

    def _driver(self, case: Case) -> Driver:
        source_code = held_out_tokens(self._model.tokenizer) if case.source_code else ()
        if case.setup not in self._llms:
            while self._llms:
                self._llms.popitem()[1].sleep()
            gc.unfreeze()
            gc.collect()
            self._llms[case.setup] = self._start(case.setup)

        params = functools.partial(SamplingParams)
        if case.structured:
            params = functools.partial(params, structured_outputs=structured.RECORDS, logit_bias=self._closing_bias)
        return Driver(self._llms[case.setup], params, self._model.config.vocab_size, self._ranks.rank, source_code)

    def _start(self, setup: Setup) -> LLM:
        model = with_expert_adapter(self._model) if setup.adapter else self._model
        options = {name: getattr(self._settings.options, name) for name in USER_OPTIONS}
        options["enable_return_routed_experts"] = setup.routed_experts
        with speculation.config_of(setup.speculation, model.config) as config:
            options["speculative_config"] = config or options["speculative_config"]
            return LLM(model, **options)


def experts_used(results: list[RequestOutput]) -> float:
    """Return the mean number of distinct experts in a layer and decode step, for requests that decoded in step."""
    routings = [result.outputs[0].routed_experts[len(result.prompt_token_ids) :] for result in results]
    by_step = np.concatenate(routings, axis=-1)  # [steps, layers, requests * top_k]
    return float(np.mean([len(np.unique(ids)) for layers in by_step for ids in layers]))


def with_expert_adapter(model: Model) -> Model:
    """Return a model that shares these weights and has a seeded adapter. A new one's zeros would multiply faster."""
    model = jax.tree.map(lambda array: array, model)
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], gain: float) -> np.ndarray:
        return (random.standard_normal(shape, np.float32) * gain * shape[-2] ** -0.5).astype(model.dtype)

    for site in lora.sites(model.config, ["experts"]):
        a_shape, b_shape = site.shapes(model.config, RANK)
        lora.attach(model, site, lora.HostAdapter(draw(a_shape, 1), draw(b_shape, _ADAPTER_GAIN), alpha=RANK))
    return model
