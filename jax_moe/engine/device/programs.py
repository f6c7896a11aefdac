"""The compiled programs that the runner launches: what is static, what is donated, and XLA's options.

An argument named `into` only lends its memory to the result, so that the result's address never changes.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Wrapped
from tqdm.auto import tqdm

from bridge.interop import card, cublas_version, on_gpu, release_torch_cache
from jax_moe.engine.device import forward, sample
from jax_moe.engine.device.forward import Hidden, Memory, SlotState
from jax_moe.engine.device.inputs import Inputs
from jax_moe.engine.device.sample import Sampled, Sampler, SamplerState
from jax_moe.engine.device.weights import Flat, HeadWeights, Weights
from jax_moe.engine.limits import Bucket
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.ops.attention.cache import KVCache
from jax_moe.ops.sampling.logprobs import TokenLogprobs

Tree = TypeVar("Tree")

_MOST_CONCURRENT_TOKENS = 1024
_OPTIONS: dict[str, object] = {
    # cuBLAS's own choice of a kernel is as good as XLA's search, which doubles the time to compile and copies the head.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # The budget has room for a step's temporaries. XLA keeps a wider margin, and would recompute and warn to reach it.
    "xla_disable_hlo_passes": "rematerialization",
}


def decode_options() -> dict[str, object]:
    """Return XLA's options for a small step: independent kernels run at once, and no product splits its sum."""
    options = _OPTIONS | {"xla_gpu_experimental_force_split_k": 1}
    # On compute capability 10.x, an older cuBLAS can corrupt the data of kernels that run beside it.
    if not on_gpu() or card().capability[0] != 10 or cublas_version() >= (13, 2):
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    return options


class LoopState(NamedTuple):
    sampler: SamplerState
    cache: KVCache
    output: Sampled  # With a first axis of steps.


class Call(NamedTuple):
    """A program with its arguments, to launch or only to compile."""

    program: Wrapped
    arguments: tuple[object, ...]

    def launch(self) -> Any:
        return self.program(*self.arguments)


def compile_all(calls: Sequence[Call], progress: bool) -> None:
    """Compile on all cores. A new executable evicts the others' graphs, so compiling is best done at once."""
    bar = tqdm(total=len(calls), desc="Compiling", unit="shape", disable=None if progress else True, leave=False)
    # Under SLURM a rank has only some of the host's cores, and memory in proportion.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with bar, ThreadPoolExecutor(cores) as pool:
        # Tracing holds the GIL, so it stays on this thread while the others compile.
        futures = [pool.submit(call.program.lower(*call.arguments).compile) for call in calls]
        for future in futures:
            future.result()
            bar.update()
    release_torch_cache()


@functools.cache
def _program(
    function: Callable[..., object], static: int, donated: tuple[str, ...], small: bool, eager: bool
) -> Wrapped:
    """Return the jitted function. An eager step runs the same kernels as a captured one, so that it rounds alike."""
    options = (decode_options() if small else _OPTIONS) | ({"xla_gpu_enable_command_buffer": ""} if eager else {})
    return jax.jit(
        function, static_argnums=range(static), donate_argnames=donated, keep_unused=True, compiler_options=options
    )


def _run_model(
    size: int, weights: Weights, inputs: Inputs[jax.Array], slots: SlotState, memory: Memory
) -> tuple[Hidden, Memory]:
    lora_rank = weights.bank.rank if weights.bank else None
    return forward.forward(size, lora_rank, weights.adapted_model(), weights.drafter.module(), inputs, slots, memory)


def _forward(
    size: int, weights: Weights, inputs: Inputs[jax.Array], slots: SlotState, memory: Memory, into: Hidden
) -> tuple[Hidden, Memory]:
    hidden, memory = _run_model(size, weights, inputs, slots, memory)
    return jax.tree.map(_write_beginning, into, hidden, is_leaf=lambda array: array is None), memory


def _write_beginning(whole: jax.Array | None, part: jax.Array) -> jax.Array | None:
    return None if whole is None else jax.lax.dynamic_update_slice_in_dim(whole, part, 0, 0)


def forward_program(tokens: int, eager: bool) -> Wrapped:
    return _program(_forward, 1, ("memory", "into"), tokens <= _MOST_CONCURRENT_TOKENS, eager)


def _sample(
    sampler: Sampler,
    head: HeadWeights,
    drafter: Flat[Drafter | None],
    inputs: Inputs[jax.Array],
    hidden: Hidden,
    allowed: jax.Array | None,
    state: SamplerState,
    into: Sampled,
) -> tuple[SamplerState, Sampled]:
    output, state = sample.sample(
        sampler, head.adapted_head(), head.screen, drafter.module(), inputs, hidden, allowed, state
    )
    return state, jax.tree.map(lambda array: array[None], output)


def sample_program(has_drafts: bool) -> Wrapped:
    return _program(_sample, 1, ("state", "into"), has_drafts, False)


def _draft(requests: int, drafter: Flat[Drafter], inputs: Inputs[jax.Array], state: SamplerState) -> SamplerState:
    return sample.draft(requests, drafter.module(), inputs, state)


def draft_program(eager: bool) -> Wrapped:
    """Return the drafter's own program. It lets the host fill a grammar's masks during the forward pass."""
    return _program(_draft, 1, ("state",), True, eager)


def _multi_step(
    bucket: Bucket, sampler: Sampler, weights: Weights, inputs: Inputs[jax.Array], state: LoopState
) -> LoopState:
    """Run several decode steps. Each drafts, verifies and accepts, with no word from the host."""

    def step(index: jax.Array, state: LoopState) -> LoopState:
        drafter = weights.drafter.module()
        if drafter and bucket.drafts:
            state = state._replace(sampler=sample.draft(bucket.requests, drafter, inputs, state.sampler))
        memory = Memory(state.cache, state.sampler.drafter_memory)
        hidden, memory = _run_model(bucket.tokens, weights, inputs, state.sampler.slots, memory)
        if state.output.expert_ids is None:
            hidden = hidden._replace(expert_ids=None)

        # A decode leaves the drafter's memory as it was until its token is drawn.
        head = weights.adapted_model().adapted_head
        output, sampler_state = sample.sample(
            sampler, head, weights.screen, drafter, inputs, hidden, None, state.sampler
        )

        def insert(steps: jax.Array, new: jax.Array) -> jax.Array:
            # An update in place would be a copy on another stream.
            return jnp.where(jax.lax.broadcasted_iota(int, steps.shape, 0) == index, new, steps)

        return LoopState(sampler_state, memory.cache, jax.tree.map(insert, state.output, output))

    return jax.lax.fori_loop(0, bucket.steps, step, state)


def multi_step_program() -> Wrapped:
    return _program(_multi_step, 2, ("state",), True, False)


def _score_prompts(
    size: int, top: int, head: HeadWeights, hidden: Hidden, start: jax.Array, into: TokenLogprobs
) -> tuple[jax.Array, TokenLogprobs]:
    return start + size, sample.score_prompts(size, top, head.adapted_head(), hidden, start, into)


def score_program() -> Wrapped:
    """Return the program that scores prompts. That program works out the next launch's start, so the host need not."""
    return _program(_score_prompts, 2, ("start", "into"), False, False)


@functools.partial(jax.jit, donate_argnames="into", keep_unused=True)
def copy(arrays: Tree, into: Tree) -> Tree:
    return jax.tree.map(jnp.copy, arrays)


@functools.partial(jax.jit, donate_argnames="array")
def clear(array: jax.Array) -> jax.Array:
    return array * 0
