"""Decode and prefill through the engine, as `LLM.generate` drives it."""

import dataclasses
import gc
import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jax_moe.engine import offline
from jax_moe.engine.engine import Engine
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.workload import ANY_WORKLOAD
from jax_moe.model import Model
from jax_moe.sampling_params import SamplerVariant, SamplingParams
from jax_moe.text.encoder import Prompt
from jax_moe.tools.bench import floor, own_loop, serving
from jax_moe.tools.bench.floor import DecodeLoad
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.shapes import WHOLE_CALLS, Case, Row


def _prompts(engine: Engine, case: Case, run: int) -> list[list[int]]:
    generator = np.random.default_rng([engine.ranks.rank, run, *case])
    return generator.integers(0, engine.config.vocab_size, (case.requests, case.prompt)).tolist()


def _params(new_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)


def _seconds(engine: Engine, prompts: list[list[int]], params: SamplingParams) -> float:
    start = time.perf_counter()
    jobs = [offline.Job("a prompt", Prompt(None, prompt), params) for prompt in prompts]
    list(offline.generate(engine, jobs, progress=False))
    return time.perf_counter() - start


def _decode_load(engine: Engine, case: Case) -> DecodeLoad:
    """From a run of the timed prompts on an engine that returns their routing."""
    for prompt in _prompts(engine, case, run=0):
        engine.add(prompt, _params(case.new_tokens))

    steps = []
    while not engine.idle:
        updates = engine.step()
        if updates and all(len(update.routed_experts[0]) == len(update.token_ids) for update in updates):
            expert_ids = np.stack([update.routed_experts[0][-1] for update in updates], axis=1)
            steps.append((len(updates), float(np.mean([len(np.unique(layer)) for layer in expert_ids]))))
    return DecodeLoad(*np.mean(steps, axis=0).tolist())


def _measure(engine: Engine, model: Model, name: str, case: Case, load: DecodeLoad | None, ceilings: Ceilings) -> Row:
    config = model.config
    prefill_floor = floor.pass_seconds(model, ceilings, np.arange(case.prompt), case.requests, config.num_experts)
    whole = _seconds(engine, _prompts(engine, case, run=0), _params(case.new_tokens))

    if load is None:
        tokens = case.requests * case.prompt
        elapsed = whole
        least = prefill_floor
    else:
        counts_prefill = name in WHOLE_CALLS
        steps = case.new_tokens if counts_prefill else case.new_tokens - 1
        tokens = case.requests * steps
        elapsed = whole if counts_prefill else whole - _seconds(engine, _prompts(engine, case, run=1), _params(1))

        middle = np.array([case.prompt + steps // 2])
        least = tokens / load.requests * floor.pass_seconds(model, ceilings, middle, load.requests, load.experts_used)
        least += prefill_floor if counts_prefill else 0

    return {
        "tok_per_s": round(tokens / elapsed),
        "floor_tok_per_s": round(tokens / least),
        "with_prefill": round(tokens / whole),
        "experts_used": load and round(load.experts_used, 1),
        "even_routing": load and round(floor.evenly_routed(config, load.requests), 1),
    }


def _decode_loads(
    engine: Engine, model: Model, options: EngineOptions, cases: Mapping[str, Case]
) -> dict[str, DecodeLoad]:
    engine.sleep()
    counting = Engine(model, dataclasses.replace(options, enable_return_routed_experts=True), 0, engine.limits)
    loads = {name: _decode_load(counting, case) for name, case in cases.items() if case.new_tokens > 1}
    counting.sleep()
    engine.wake_up()
    return loads


def rows(
    model: Model, seeded: bool, cases: Mapping[str, Case], options: EngineOptions, ceilings: Ceilings, http: bool
) -> Iterator[Row]:
    """With a mesh, every rank runs each case on prompts of its own, and the figures are those of one rank."""
    counted = serving.Counted(model)
    engine = Engine(model, options, seed=0)
    longest = max(case.prompt + case.new_tokens for case in cases.values())
    if longest > engine.limits.context:
        raise ValueError(f"a case needs a context of {longest}, and the KV cache allows {engine.limits.context}")

    greedy = ANY_WORKLOAD._replace(variants=frozenset([SamplerVariant()]), prompt_logprobs=False)
    workload = ANY_WORKLOAD if "mixed" in cases else greedy
    timed = {name: case for name, case in cases.items() if name not in ("mixed", "own-loop")}
    engine.compile_for(workload, progress=True)
    loads = _decode_loads(engine, model, options, timed)

    engine.warm_up(progress=True, workload=workload)
    _seconds(engine, [[0]], _params(2))  # The first call reads the tokenizer.
    gc.collect()
    gc.freeze()  # As a server does.

    common = {
        "ranks": engine.ranks.size,
        "weights_GB": round(sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(model)) / 1e9, 2),
        "weights": "seeded" if seeded else "trained",
    }
    for name, case in timed.items():
        yield {"case": name, **_measure(engine, model, name, case, loads.get(name), ceilings), **common}
        if http and name in WHOLE_CALLS:
            yield {"case": f"{name}, HTTP", **serving.over_http(engine, case)}
    if "mixed" in cases:
        yield {"case": "mixed", **serving.stalls(engine, counted, cases["mixed"])}
    if "own-loop" in cases:
        engine.sleep()
        yield {"case": "own-loop", **own_loop.row(model, cases["own-loop"])}
