"""`steps` as the compiled programs that the runner launches: what is static, what is donated, and XLA's options.

An argument named `into` only lends its memory to the result, so that the result's address never changes.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef
from tqdm.auto import tqdm

from bridge.interop import card, cublas_version, on_gpu, release_torch_cache
from jax_moe.engine import steps, verification
from jax_moe.engine.batch import Layout, unpack
from jax_moe.engine.drafters import Drafter
from jax_moe.engine.steps import Caches, Hidden, LoopState, Sampler, SlotState, StepOutput
from jax_moe.model import Model
from jax_moe.model.linear import Linear
from jax_moe.ops.logprobs import TokenLogprobs
from jax_moe.ops.step import NO_RING

Module = TypeVar("Module")

_WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
# cuBLAS's own choice of a kernel is as good as XLA's search, which doubles the time to compile and copies the head.
_UNTUNED: dict[str, object] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def decode_options() -> dict[str, object]:
    """A decode step has many tiny kernels: let independent ones run at once, and add none to sum up a split product."""
    options = _UNTUNED | {"xla_gpu_experimental_force_split_k": 1}
    # On compute capability 10.x, an older cuBLAS can corrupt the data of kernels that run beside it.
    if not on_gpu() or card().capability[0] != 10 or cublas_version() >= (13, 2):
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    return options


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat(Generic[Module]):
    """A module that is flattened once. `jit` dispatches it many times faster than the module itself."""

    leaves: list[jax.Array]
    tree: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def of(cls, module: Module) -> "Flat[Module]":
        return cls(*jax.tree.flatten(module))

    def module(self) -> Module:
        return self.tree.unflatten(self.leaves)


class Call(NamedTuple):
    """A program with its arguments, to launch or only to compile."""

    program: Wrapped
    arguments: tuple[object, ...]

    def launch(self) -> Any:
        return self.program(*self.arguments)


def compile_all(calls: Sequence[Call], progress: bool) -> None:
    """On all cores. A new executable evicts the others' graphs, so compiling is best done at once."""
    bar = tqdm(total=len(calls), desc="Compiling", unit="shape", disable=None if progress else True, leave=False)
    with bar, ThreadPoolExecutor(os.cpu_count()) as pool:
        # Tracing holds the GIL, so it stays on this thread while the others compile.
        futures = [pool.submit(call.program.lower(*call.arguments).compile) for call in calls]
        for future in futures:
            future.result()
            bar.update()
    release_torch_cache()  # Tracing has warmed the experts' kernels up, on torch's memory.


def _forward(
    layout: Layout,
    model: Flat[Model],
    drafter: Flat[Drafter | None],
    packed: jax.Array,
    slots: SlotState,
    caches: Caches,
    into: Hidden,
) -> tuple[Hidden, Caches]:
    return steps.forward(model.module(), drafter.module(), unpack(packed, layout), slots, caches)


@functools.cache
def forward(decoding: bool, eager: bool) -> Wrapped:
    """An eager step runs the same kernels as a captured one, so that it rounds alike."""
    options = (decode_options() if decoding else _UNTUNED) | (_WITHOUT_GRAPHS if eager else {})
    return jax.jit(
        _forward,
        static_argnames="layout",
        donate_argnames=("caches", "into"),
        keep_unused=True,
        compiler_options=options,
    )


def _sample(
    layout: Layout,
    sampler: Sampler,
    head: Flat[Linear],
    drafter: Flat[Drafter | None],
    packed: jax.Array,
    hidden: Hidden,
    slots: SlotState,
    allowed: jax.Array | None,
    into: StepOutput,
) -> tuple[StepOutput, SlotState]:
    return steps.sample(sampler, head.module(), drafter.module(), unpack(packed, layout), hidden, slots, allowed)


sample = jax.jit(
    _sample,
    static_argnames=("layout", "sampler"),
    donate_argnames=("slots", "into"),
    keep_unused=True,
    compiler_options=_UNTUNED,
)


def _draft(layout: Layout, drafter: Flat[Drafter], packed: jax.Array, slots: SlotState) -> SlotState:
    return verification.draft(drafter.module(), unpack(packed, layout), slots)


@functools.cache
def draft(eager: bool) -> Wrapped:
    """A program of its own, so that the host can fill a grammar's masks for the drafts during the forward pass."""
    options = decode_options() | (_WITHOUT_GRAPHS if eager else {})
    return jax.jit(
        _draft, static_argnames="layout", donate_argnames="slots", keep_unused=True, compiler_options=options
    )


def _verify(
    layout: Layout,
    sampler: Sampler,
    head: Flat[Linear],
    drafter: Flat[Drafter],
    packed: jax.Array,
    hidden: Hidden,
    slots: SlotState,
    allowed: jax.Array | None,
    caches: Caches,
    into: StepOutput,
) -> tuple[SlotState, Caches, StepOutput]:
    batch = unpack(packed, layout)
    return verification.verify(sampler, head.module(), drafter.module(), batch, hidden, slots, caches, allowed)


@functools.cache
def verify() -> Wrapped:
    return jax.jit(
        _verify,
        static_argnames=("layout", "sampler"),
        donate_argnames=("slots", "caches", "into"),
        keep_unused=True,
        compiler_options=decode_options(),
    )


def _multi_step(
    layout: Layout,
    sampler: Sampler,
    model: Flat[Model],
    drafter: Flat[Drafter | None],
    packed: jax.Array,
    state: LoopState,
) -> LoopState:
    return steps.multi_step(sampler, model.module(), drafter.module(), unpack(packed, layout), state)


@functools.cache
def multi_step() -> Wrapped:
    return jax.jit(
        _multi_step, static_argnames=("layout", "sampler"), donate_argnames="state", compiler_options=decode_options()
    )


@functools.partial(jax.jit, compiler_options=_UNTUNED)
def score_prompts(head: Flat[Linear], hidden: Hidden, targets: jax.Array) -> TokenLogprobs:
    return steps.score_prompts(head.module(), hidden, targets)


@functools.partial(jax.jit, donate_argnames="into", keep_unused=True)
def copy(output: StepOutput, into: StepOutput) -> StepOutput:
    return jax.tree.map(jnp.copy, output)


@functools.partial(jax.jit, donate_argnames="into")
def overwrite(values: jax.Array, into: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(into, values, (0,))


@functools.partial(jax.jit, donate_argnames="into")
def set_row(index: int, row: jax.Array, into: jax.Array) -> jax.Array:
    return into.at[index].set(row)


@functools.partial(jax.jit, donate_argnames="caches")
def copy_rings(rings: jax.Array, lengths: jax.Array | None, caches: Caches) -> Caches:
    """See `Buffers.save_snapshots`."""
    sources, targets = rings[:, 0], rings[:, 1]
    if lengths is not None:
        targets = jnp.where(lengths[sources] == rings[:, 2], targets, NO_RING)
    return tuple(cache.copy_rings(sources, targets) for cache in caches)
