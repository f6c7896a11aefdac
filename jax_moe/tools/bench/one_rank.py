"""One rank of a group of eight, on one device: whether its host keeps that device as busy as a lone engine's does."""

import dataclasses
import gc
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from bridge.exchange import meshes
from bridge.experts import MoeBackend
from bridge.interop import on_gpu
from bridge.interop.custom_call import PYTHON_CALL_EVENT
from bridge.spec import Routed
from bridge.tools import kernel_trace, other_ranks
from bridge.tools.kernel_trace import Kernel
from jax_moe.distributed.ranks import SingleRank
from jax_moe.engine.engine import Engine
from jax_moe.engine.lockstep import Lockstep
from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model
from jax_moe.model.layers import Block
from jax_moe.sampling_params import SamplerVariant
from jax_moe.tools.bench import engines, profile, serving
from jax_moe.tools.bench.cases import Case
from jax_moe.tools.bench.parts import Placed

logger = logging.getLogger(__name__)

RANKS = 8
_PROMPT = 896  # 32 of them fill their steps exactly, so that only one shape with prompts compiles.
_PROMPT_TOKENS_IN_A_STEP = 4096
_SETTLING_LAUNCHES = 8
_TIMED_LAUNCHES = 100
_TRACED_LAUNCHES = 24


class OneRankRow(TypedDict):
    case: str
    requests: int  # On this rank, and as many on each other.
    layers: int
    experts: int  # On this rank.
    step_us: int
    kernels_us: int | None  # The time in a step during which the GPU runs any kernel.
    ratio: float | None
    agreement_us: int
    python_calls: int  # For the experts, in the timed steps.
    prefill_tok_per_s: int


class _Group(SingleRank):
    """The others really answer each round. Their demands are taken to be this rank's."""

    size = RANKS

    def __init__(self, peers: other_ranks.Peers) -> None:
        self.seconds: list[float] = []
        self._peers = peers

    def all_numbers(self, *numbers: int) -> list[Sequence[int]]:
        start = time.perf_counter()
        self._peers.round(numbers)
        self.seconds.append(time.perf_counter() - start)
        return [numbers] * self.size


def part_of(model: Model, layers: int, most_tokens: int) -> Model:
    """Rank 0's part of a model with this many layers. They are copies of `model`'s, each in memory of its own."""
    config = model.config
    meshes.check_experts_divide(config.num_experts, RANKS)

    generator = np.random.default_rng(0)
    count = (RANKS - 1) * most_tokens
    others = Routed(
        x=generator.standard_normal((count, config.hidden_size), np.float32),
        ids=generator.random((count, config.num_experts)).argsort()[:, : config.top_k].astype(np.int32),
        gates=np.full((count, config.top_k), 1 / config.top_k, np.float32),
    )
    exchange = other_ranks.SuppliedRows(RANKS, others, model.dtype.name)

    def own_copy(block: Block) -> Block:
        def copy(path: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
            return array[: len(array) // RANKS] if "experts" in jax.tree_util.keystr(path) else jnp.copy(array)

        block = jax.tree.map_with_path(copy, block)
        block.moe.backend = MoeBackend(block.moe.backend.kernel, exchange)
        return block

    originals = [layer % config.num_layers for layer in range(layers)]
    return Model(
        dataclasses.replace(config, windows=tuple(config.windows[layer] for layer in originals)),
        model.tokenizer,
        None,
        base=model.base,
        embedding=model.embedding[...],
        blocks=[own_copy(model.blocks[layer]) for layer in originals],
        norm=model.norm,
        head=model.head,
    )


def rows(load: Callable[[], Model], layers: int, requests: int, options: EngineOptions) -> Iterator[OneRankRow]:
    """The model from `load` has all the experts. It is freed once this rank's part has been copied."""
    logger.info(
        "This leaves out the transfer of tokens and its kernels, and any wait for a slower rank. "
        "The other ranks' tokens are supplied, evenly routed, and %d processes answer for them in each step",
        RANKS - 1,
    )
    # Enough that no request ends, however many steps a launch takes.
    case = Case(requests, _PROMPT, new_tokens=8 * (_SETTLING_LAUNCHES + _TIMED_LAUNCHES + _TRACED_LAUNCHES) + requests)
    options = dataclasses.replace(
        options,
        max_num_seqs=requests,
        max_model_len=case.context,
        max_num_batched_tokens=min(_PROMPT_TOKENS_IN_A_STEP, requests * _PROMPT),
    )

    with other_ranks.peers(RANKS) as peers:
        part = part_of(load(), layers, most_tokens=requests + _PROMPT_TOKENS_IN_A_STEP)
        engine = Engine(part, options, seed=0)
        group = _Group(peers)
        engine.lockstep = Lockstep(group, engine.limits)
        yield _row(engine, group, case)


def _row(engine: Engine, group: _Group, case: Case) -> OneRankRow:
    # Both at once, and none of the shapes between them.
    buckets = [engine.limits.bucket(case.requests, chunks) for chunks in (0, engine.limits.chunks)]
    engine.runner.compile(buckets, [SamplerVariant()], prompt_logprobs=False, progress=True)

    request_ids = _prefill(engine, case, "warm")
    _launch(engine, _SETTLING_LAUNCHES)
    for request_id in request_ids:
        engine.abort(request_id)
    while not engine.idle:
        engine.step()
    gc.collect()
    gc.freeze()  # As a server does.

    start = time.perf_counter()
    _prefill(engine, case, "timed")
    prefill_seconds = time.perf_counter() - start
    _launch(engine, _SETTLING_LAUNCHES)

    group.seconds.clear()
    with serving.counting_events() as events:
        start = time.perf_counter()
        steps = _launch(engine, _TIMED_LAUNCHES)
        step_us = 1e6 * (time.perf_counter() - start) / steps
    agreement_us = 1e6 * statistics.median(group.seconds)

    kernels_us = _kernels_us(engine) if on_gpu() else None
    return OneRankRow(
        case="one-rank",
        requests=engine.status.running,
        layers=engine.config.num_layers,
        experts=engine.config.num_experts // RANKS,
        step_us=round(step_us),
        kernels_us=round(kernels_us) if kernels_us else None,
        ratio=round(step_us / kernels_us, 3) if kernels_us else None,
        agreement_us=round(agreement_us),
        python_calls=events[PYTHON_CALL_EVENT],
        prefill_tok_per_s=round(case.requests * case.prompt / prefill_seconds),
    )


def _prefill(engine: Engine, case: Case, run: str) -> list[int]:
    """Until every request has its first token. Returns their ids."""
    request_ids = engines.submit(engine, case, run)
    waiting = set(request_ids)
    while waiting:
        for update in engine.step():
            if update.is_last:
                raise RuntimeError(f"a request has ended before the timed steps: {update.error or 'it is too short'}")
            waiting.discard(update.request_id)
    return request_ids


def _launch(engine: Engine, launches: int) -> int:
    """Returns the steps that they take."""
    steps = 0
    for _ in range(launches):
        engine.step()
        steps += engine.lockstep.bucket.steps if engine.lockstep.bucket else 0
    return steps


def _kernels_us(engine: Engine) -> float:
    steps: list[int] = []
    kernels = kernel_trace.record(lambda: steps.append(_launch(engine, _TRACED_LAUNCHES)))
    return busy_us(kernels) / sum(steps)


def busy_us(kernels: Sequence[Kernel]) -> float:
    """They are in the order in which they begin. Where they overlap, the time counts once."""
    return profile.microseconds_by_part([Placed(kernel, "rest") for kernel in kernels])["rest"] if kernels else 0.0
