"""Runs the engine's cases through vLLM. This needs a process in which JAX has not taken the GPU's memory."""

import dataclasses
import functools
import importlib.util
import logging
import operator
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from jax_moe.config import ModelConfig
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.textfile import JsonObject
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.engine.driver import Driver, held_out_tokens
from jax_moe.tools.bench.rows import PeerRow, Row, or_failure
from jax_moe.tools.lossy import lossy_settings

if TYPE_CHECKING:
    from jax_moe.checkpoint.reader import Checkpoint

logger = logging.getLogger(__name__)

_MOST_CAPTURED = 2048  # Tokens in a step, as in vLLM's own recipe for GPT-OSS.
_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 1024, 32), *range(1024, _MOST_CAPTURED + 1, 64))
# Triton compiles a kernel again for sizes that 16 divides. In larger steps, these lengths meet every such variant.
_WARM_LENGTHS = [_MOST_CAPTURED + base + rest for base in range(0, 512, 32) for rest in (1, 4, 16)]
# The engine's options that the peer gets too, by its own names.
_SHARED_OPTIONS = {
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "kv_cache_bytes": "kv_cache_memory_bytes",
    "kv_cache_dtype": "kv_cache_dtype",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "enable_prefix_caching": "enable_prefix_caching",
    "enforce_eager": "enforce_eager",
    "logprobs_mode": "logprobs_mode",
}


def check(cases: Mapping[str, Case], options: EngineOptions, dtype: str) -> None:
    """Refuse what the peer cannot run as we do, before either engine starts."""
    for name, case in cases.items():
        if case.structured or case.setup.adapter:
            raise ValueError(f"the peer runs without a tokenizer and without adapters, so it cannot run {name}")
        if case.setup.speculation and case.setup.speculation.method == "ngram" and not case.source_code:
            raise ValueError(f"the peer's ngram finds no drafts in the random prompts of {name}: choose a code case")

    if len({case.setup for case in cases.values()}) > 1:
        raise ValueError("the peer starts once, so its cases must agree in their speculation and their routed experts")
    if dtype == "float32":
        raise ValueError("the peer runs in bfloat16, so --dtype float32 cannot be compared with it")
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("the peer needs vLLM, which is not installed: pip install vllm==0.36.0")
    if options.has_fp8_activations:
        logger.warning("The peer does not get --moe-activation-dtype: its experts keep their inputs in bfloat16")


def speeds(rows: Sequence[Row]) -> dict[str, int]:
    """Return the tokens a second of each case that ran, by its name."""
    return {str(row["case"]): speed for row in rows if isinstance(speed := row.get("peer_tok_per_s"), int)}


def import_vllm() -> None:
    """Import vLLM, which sets torch up and so must come before it."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if importlib.util.find_spec("flashinfer") is None:
        logger.warning("FlashInfer is not installed, so vLLM runs top-p in its Triton kernel")
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")

    with redirect_stdout(sys.stderr):  # Its log keeps this stream.
        importlib.import_module("vllm")


def rows(
    checkpoint: "Checkpoint", cases: Mapping[str, Case], options: EngineOptions, overrides: JsonObject
) -> Iterator[Row]:
    """Yield a row for each case. `overrides` go to vLLM's `LLM`, in place of the arguments that are chosen here."""
    import vllm

    from jax_moe.tools.bench.engine import speculation

    config = checkpoint.config
    source_code = held_out_tokens(checkpoint.tokenizer) if any(case.source_code for case in cases.values()) else ()

    start = time.perf_counter()
    (setup,) = {case.setup for case in cases.values()}
    with redirect_stdout(sys.stderr), speculation.config_of(setup.speculation, config) as own_drafter:
        drafter = own_drafter or options.speculative_config
        llm = vllm.LLM(checkpoint.name, **(_arguments(cases.values(), config, options, drafter) | overrides))
    logger.info("vLLM took %.0f s to start", time.perf_counter() - start)

    sampling_params = functools.partial(vllm.SamplingParams, flat_logprobs=True)
    driver = Driver(llm, sampling_params, config.vocab_size, source_code=source_code)

    def rows_of(name: str, case: Case) -> Iterator[PeerRow]:
        driver.warm_up(case)
        before = _draft_counts(driver) if drafter else None
        speed = driver.measure(case)
        row = PeerRow(
            case=name,
            requests=case.requests,
            peer=f"vLLM {vllm.__version__}",
            peer_tok_per_s=speed.tok_per_s,
            peer_steady_tok_per_s=speed.steady_tok_per_s,
            peer_ms=speed.milliseconds,
            cached=speed.run.cached,
            experts=config.num_experts,
            lossy=" ".join(name for name in lossy_settings(options) if name in _SHARED_OPTIONS) or None,
        )
        if before:
            drafts, accepted = map(operator.sub, _draft_counts(driver), before)
            row["acceptance_length"] = round(1 + accepted / max(drafts, 1), 2)
        yield row

    yield from or_failure("warm-up, vLLM", _compile_kernels(driver))
    for name, case in cases.items():
        yield from or_failure(f"{name}, vLLM", rows_of(name, case))


def _arguments(
    cases: Collection[Case], config: ModelConfig, options: EngineOptions, drafter: SpeculativeConfig | None
) -> JsonObject:
    """Return the arguments of vLLM's `LLM`."""
    drafts = drafter.num_speculative_tokens if drafter else 0
    # Near the end of its context it drafts no more.
    context = max(_WARM_LENGTHS[-1] + 1, *(case.context + 2 * drafts for case in cases))
    steady_steps = {case.requests * (1 + drafts) for case in cases if case.cached}  # These then need no padding.

    shared = {theirs: getattr(options, ours) for ours, theirs in _SHARED_OPTIONS.items()}
    return {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": min(context, config.context_length),
        "enable_extensible_kv_cache": False,  # Its cache then has a fixed size, as ours has.
        "enable_return_routed_experts": any(case.setup.routed_experts for case in cases),
        "compilation_config": {
            "cudagraph_capture_sizes": sorted(size for size in {*_GRAPH_SIZES, *steady_steps} if size <= _MOST_CAPTURED)
        },
        "worker_extension_cls": "bridge.tools.vllm_routing.WarmUp",
        **{name: value for name, value in shared.items() if value is not None},
        **(_speculative_arguments(drafter) if drafter else {}),
    }


def _speculative_arguments(drafter: SpeculativeConfig) -> JsonObject:
    config = {name: value for name, value in dataclasses.asdict(drafter).items() if value is not None}
    if length := config.pop("acceptance_length", None):
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    return {"speculative_config": config, "disable_log_stats": False}  # Only its statistics count the drafts.


def _draft_counts(driver: Driver) -> list[int]:
    """Return how many runs of drafts vLLM has verified so far, and how many draft tokens it has accepted."""
    metrics = driver.llm.get_metrics()
    names = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"
    return [sum(metric.value for metric in metrics if metric.name == name) for name in names]


def _compile_kernels(driver: Driver) -> Iterator[Row]:
    """Compile what vLLM would otherwise compile in a timed run. This yields no row, and is lazy for `or_failure`."""
    start = time.perf_counter()
    driver.llm.collective_rpc("compile_routing_kernels")
    for length in _WARM_LENGTHS:
        if length < driver.llm.model_config.max_model_len:
            driver.run(Case(1, length, 1), "warm")
    logger.info("vLLM took %.0f s to compile its kernels", time.perf_counter() - start)
    yield from ()
