"""Decode and prefill through `LLM.generate`, and decode in a loop of the user's own."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.engine.engine import Counters
from jax_moe.llm import LLM
from jax_moe.model import Model
from jax_moe.sampling_params import SamplingParams
from jax_moe.tools.bench import serving
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.layer import MXFP4_BYTES, expert_weights
from jax_moe.tools.bench.shapes import WHOLE_CALLS, Case

_WARM_STEPS = 8


def _floor(model: Model, ceilings: Ceilings, positions: np.ndarray, requests: float, experts_used: float) -> float:
    """Seconds for one pass over `positions` of each request: its weights and cache read once, its FLOPs at peak."""
    config, tokens = model.config, requests * len(positions)
    layers, itemsize = len(config.windows), model.dtype.itemsize
    dense = layers * config.hidden_size * (sum(config.qkv_sizes) + config.qkv_sizes[0] + config.num_experts)
    head = config.vocab_size * config.hidden_size
    packed = model.blocks[0].moe.experts.layout != "dense"
    if model.mesh is not None:  # A rank reads only its own experts, whichever rank's tokens chose them.
        ranks = model.mesh.size
        experts_used = config.num_experts * (1 - (1 - experts_used / config.num_experts) ** ranks) / ranks
    experts = layers * expert_weights(config)
    keys = sum(np.minimum(positions + 1, window or config.context_length) for window in config.windows)

    bytes_read = itemsize * (dense + head) + experts_used * experts * (MXFP4_BYTES if packed else itemsize)
    bytes_read += itemsize * requests * int(np.max(keys)) * 2 * config.qkv_sizes[1]
    flops = 2 * tokens * (dense + config.top_k * experts) + 2 * requests * head
    return ceilings.floor(bytes_read, flops + 4 * requests * float(np.sum(keys)) * config.qkv_sizes[0])


def _measure(llm: LLM, model: Model, case: Case, ceilings: Ceilings, whole_call: bool) -> dict[str, Any]:
    generator, config = np.random.default_rng([llm._engine.ranks.rank, *case]), model.config

    def seconds(new_tokens: int) -> float:
        prompts = generator.integers(0, config.vocab_size, (case.requests, case.prompt)).tolist()
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    prefill_floor = _floor(model, ceilings, np.arange(case.prompt), case.requests, config.num_experts)
    prefill, counters = 0 if whole_call else seconds(1), Counters()
    llm._engine.counters = counters
    if case.new_tokens == 1:
        tokens, elapsed, whole, used, floor = case.requests * case.prompt, prefill, prefill, None, prefill_floor
    else:
        whole, steps = seconds(case.new_tokens), case.new_tokens - (not whole_call)
        tokens, elapsed, used = case.requests * steps, whole - prefill, round(counters.experts_used / counters.steps, 1)
        together, middle = counters.rows / counters.steps, np.array([case.prompt + steps // 2])
        floor = tokens / together * _floor(model, ceilings, middle, together, used) + whole_call * prefill_floor
    return {
        "tok_per_s": round(tokens / elapsed),
        "floor_tok_per_s": round(tokens / floor),
        "with_prefill": round(tokens / whole),
        "experts_used": used,
        "even_routing": used
        and round(config.num_experts * (1 - (1 - config.top_k / config.num_experts) ** together), 1),
    }


def _own_loop(model: Model, case: Case) -> dict[str, Any]:
    """With the model flattened once, and then with Flax flattening it for every call, as when it is the argument."""
    weights, tree = jax.tree.flatten(model)

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(weights: Any, tokens: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        logits, cache = jax.tree.unflatten(tree, weights).step(tokens, cache)
        return logits[:, -1].argmax(-1, keepdims=True), cache

    def speed(flat: Any) -> int:
        empty = model.init_cache(case.requests, case.prompt + case.new_tokens + _WARM_STEPS)
        # The time does not depend on what the cache holds.
        tokens, cache = (
            jnp.ones((case.requests, 1), jnp.int32),
            dataclasses.replace(empty, lengths=empty.lengths + case.prompt),
        )
        for count in (_WARM_STEPS, case.new_tokens):
            start = time.perf_counter()
            for _ in range(count):
                tokens, cache = step(flat(), tokens, cache)
            tokens.block_until_ready()
        return round(case.requests * case.new_tokens / (time.perf_counter() - start))

    return {"tok_per_s": speed(lambda: weights), "flattening_each_step": speed(lambda: jax.tree.leaves(model))}


def rows(
    model: Model, seeded: bool, cases: Mapping[str, Case], ceilings: Ceilings, http: bool
) -> Iterator[dict[str, Any]]:
    """With a mesh, every rank runs each case on prompts of its own, and the figures are those of one rank."""
    counted, longest = serving.Counted(model), max(case.prompt + case.new_tokens for case in cases.values())
    llm = LLM(model)
    engine = llm._engine
    if longest > engine.limits.context:
        raise ValueError(f"a case needs a context of {longest}, and the KV cache allows {engine.limits.context}")
    engine.warm_up(progress=True, for_any_request="mixed" in cases)
    llm.generate(
        [0], SamplingParams(max_tokens=2, temperature=0), use_tqdm=False
    )  # The first call reads the tokenizer.
    common = {
        "ranks": engine.ranks.size,
        "weights_GB": round(sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(model)) / 1e9, 2),
        "weights": "seeded" if seeded else "trained",
    }
    for name, case in cases.items():
        if name == "mixed":
            yield {"case": name, **serving.stalls(engine, counted, case)}
        elif name != "own-loop":
            yield {"case": name, **_measure(llm, model, case, ceilings, name in WHOLE_CALLS), **common}
        if http and name in WHOLE_CALLS:
            yield {"case": f"{name}, HTTP", **serving.over_http(engine, case)}
    if "own-loop" in cases:
        llm.sleep()
        yield {"case": "own-loop", **_own_loop(model, cases["own-loop"])}
