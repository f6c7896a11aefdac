"""Decode and prefill through `LLM.generate`."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jax_moe.bench.hardware import Ceilings
from jax_moe.bench.layer import expert_weights
from jax_moe.bench.shapes import CASES, Case
from jax_moe.checkpoint import Checkpoint
from jax_moe.engine.core import Counters
from jax_moe.llm import LLM
from jax_moe.loader import build
from jax_moe.model import Model
from jax_moe.params import SamplingParams


def _floor(model: Model, ceilings: Ceilings, positions: np.ndarray, requests: int, experts_used: float) -> float:
    """Seconds for one pass over `positions` of each request: its weights and cache read once, its FLOPs at peak."""
    config, tokens = model.config, requests * len(positions)
    layers, itemsize = len(config.windows), model.dtype.itemsize
    dense = layers * config.hidden_size * (sum(config.qkv_sizes) + config.qkv_sizes[0] + config.num_experts)
    head = config.vocab_size * config.hidden_size
    packed = model.blocks[0].moe.experts.layout != "dense"
    if model._mesh is not None:  # A rank reads only its own experts, whichever rank's tokens chose them.
        ranks = model._mesh.size
        experts_used = config.num_experts * (1 - (1 - experts_used / config.num_experts) ** ranks) / ranks
    experts = layers * expert_weights(config)
    keys = sum(np.minimum(positions + 1, window or config.context_length) for window in config.windows)

    bytes_read = itemsize * (dense + head) + experts_used * experts * (17 / 32 if packed else itemsize)
    bytes_read += itemsize * requests * int(np.max(keys)) * 2 * config.qkv_sizes[1]
    flops = 2 * tokens * (dense + config.top_k * experts) + 2 * requests * head
    return ceilings.floor(bytes_read, flops + 4 * requests * float(np.sum(keys)) * config.qkv_sizes[0])


def _measure(llm: LLM, model: Model, case: Case, ceilings: Ceilings) -> dict[str, Any]:
    generator, config = np.random.default_rng(llm._engine.team.rank), model.config

    def seconds(new_tokens: int) -> float:
        prompts = generator.integers(0, config.vocab_size, (case.requests, case.prompt)).tolist()
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    seconds(min(case.new_tokens, 16))  # Compiles and captures.
    prefill = seconds(1)
    if case.new_tokens == 1:
        tokens, elapsed, whole, used = case.requests * case.prompt, prefill, prefill, None
        floor = _floor(model, ceilings, np.arange(case.prompt), case.requests, config.num_experts)
    else:
        counters = llm._engine.counters = Counters()
        whole, steps = seconds(case.new_tokens), case.new_tokens - 1
        tokens, elapsed, used = case.requests * steps, whole - prefill, round(counters.experts_used / counters.steps, 1)
        floor = steps * _floor(model, ceilings, np.array([case.prompt + steps // 2]), case.requests, used)
    return {
        "tok_per_s": round(tokens / elapsed),
        "floor_tok_per_s": round(tokens / floor),
        "with_prefill": round(tokens / whole),
        "experts_used": used,
        "even_routing": used
        and round(config.num_experts * (1 - (1 - config.top_k / config.num_experts) ** case.requests), 1),
    }


def rows(
    source: str, cases: Sequence[str], ceilings: Ceilings, dtype: str, backend: str, mesh: Mesh | None, exchange: str
) -> Iterator[dict[str, Any]]:
    """With a mesh, every rank runs each case on prompts of its own, and the figures are those of one rank."""
    checkpoint = Checkpoint(source)
    model = build(checkpoint, dtype, backend, mesh, exchange)
    llm = LLM(model)
    common = {
        "ranks": llm._engine.team.size,
        "weights_GB": round(sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(model)) / 1e9, 2),
        "weights": "seeded" if checkpoint.seeded else "trained",
    }
    for name in cases:
        yield {"case": name, **_measure(llm, model, CASES[name], ceilings), **common}
