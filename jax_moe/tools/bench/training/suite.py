"""Times LoRA steps, each beside its floor, its peer, and the same model with pure JAX's experts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.stages import Compiled, Lowered

from bridge.interop import torch_peak_bytes
from jax_moe.model import Model
from jax_moe.model.layers import MoE, Step
from jax_moe.model.lora import add_lora
from jax_moe.tools.bench import floor, layer
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.profile import training_step
from jax_moe.tools.bench.rows import LoraRow, Row, or_failure
from jax_moe.tools.bench.training import peer
from jax_moe.tools.bench.training.cases import (
    ALPHA,
    DEFAULT_TRAINING_CASE,
    LEARNING_RATE,
    RANK,
    TrainingCase,
    time_steps,
)

Arrays = list[jax.Array]


@dataclass(frozen=True, kw_only=True)
class Settings:
    cases: Sequence[TrainingCase]
    times_pure_jax: bool
    profiles: bool
    lists_all_kernels: bool
    peer_rows: Sequence[Row]


def rows(model: Model, seeded: bool, ceilings: Ceilings, settings: Settings) -> Iterator[Row]:
    all_targets = {case.targets for case in settings.cases}
    trainers = {targets: _Trainer(_copy(model), targets) for targets in all_targets}
    programs = _compile_all(trainers, settings.cases)
    fitting = []

    def timed(case: TrainingCase) -> Iterator[Row]:
        floor_seconds = floor.training_seconds(model, ceilings, case)
        row = _row(trainers[case.targets], programs[case], case, floor_seconds, seeded)
        if settings.times_pure_jax and case.name == DEFAULT_TRAINING_CASE:
            row["pure_jax_ms"] = layer.unless_out_of_memory(lambda: _pure_jax_milliseconds(model, case))

        if ours := row["jax_moe_ms"]:
            fitting.append(case)
            if theirs := peer.milliseconds(settings.peer_rows, case):
                row["peer_ms"] = theirs
                row["ratio"] = round(theirs / ours, 2)
        yield row

    def profiled(case: TrainingCase) -> Iterator[Row]:
        step = trainers[case.targets].start(programs[case].result(), case)
        yield from training_step.rows(step, case.name, settings.lists_all_kernels)

    for case in settings.cases:
        yield from or_failure(case.name, timed(case))
    if settings.profiles:  # Last, since launches can stay slower once the profiler has started.
        for case in fitting:
            yield from or_failure(case.name, profiled(case))


def _copy(model: Model) -> Model:
    """Return a model that shares every array with this one."""
    return jax.tree.map(lambda array: array, model)


class _Trainer:
    """Adds adapters to a model, and trains them by gradient descent. Between cases they wait on the host."""

    def __init__(self, model: Model, targets: Sequence[str]) -> None:
        add_lora(model, RANK, ALPHA, targets, rngs=nnx.Rngs(0))
        self._vocab_size = model.config.vocab_size
        self._graph = nnx.graphdef(model)
        adapters = nnx.state(model, nnx.LoRAParam)
        frozen = nnx.state(model, nnx.Not(nnx.LoRAParam))

        # Flattened once, or every step would wait for Flax.
        self._new_adapters, self._adapters_tree = jax.tree.flatten(jax.device_get(adapters))
        self._frozen, self._frozen_tree = jax.tree.flatten(frozen)

    def lower(self, case: TrainingCase, options: Mapping[str, object] | None = None) -> Lowered:
        step = jax.jit(self._step, donate_argnums=0, compiler_options=dict(options or {}))
        return step.lower(self._new_adapters, self._frozen, case.token_ids(self._vocab_size), case.segment_ids)

    def start(self, program: Compiled, case: TrainingCase) -> Callable[[], float]:
        """Return a function that takes the next step and returns its loss."""
        adapters = jax.tree.map(jnp.array, self._new_adapters)
        batch = jax.device_put((case.token_ids(self._vocab_size), case.segment_ids))

        def step() -> float:
            nonlocal adapters
            loss, adapters = jax.block_until_ready(program(adapters, self._frozen, *batch))
            return float(loss)

        return step

    def _step(
        self, adapters: Arrays, frozen: Arrays, tokens: jax.Array, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Arrays]:
        examples = 1 if segment_ids is None else segment_ids.max() + 1

        def mean_loss(adapters: Arrays) -> jax.Array:
            states = jax.tree.unflatten(self._adapters_tree, adapters), jax.tree.unflatten(self._frozen_tree, frozen)
            model = nnx.merge(self._graph, *states)
            return -model.logprobs(tokens, segment_ids=segment_ids).sum() / (tokens.size - examples)

        loss, gradients = jax.value_and_grad(mean_loss)(adapters)
        return loss, jax.tree.map(lambda value, gradient: value - LEARNING_RATE * gradient, adapters, gradients)


def _compile_all(
    trainers: Mapping[tuple[str, ...], _Trainer], cases: Sequence[TrainingCase]
) -> dict[TrainingCase, Future[Compiled]]:
    """Compile every case before any is timed. Each future is done on return, and holds a program or its error."""
    programs = {}
    # Tracing holds the GIL, so one thread traces while the others compile.
    with ThreadPoolExecutor(1) as tracer, ThreadPoolExecutor(len(cases)) as compilers:
        for case in cases:
            tracing = tracer.submit(trainers[case.targets].lower, case)
            programs[case] = compilers.submit(lambda tracing: tracing.result().compile(), tracing)
    return programs


def _row(
    trainer: _Trainer, compiling: Future[Compiled], case: TrainingCase, floor_seconds: float, seeded: bool
) -> LoraRow:
    program = layer.unless_out_of_memory(compiling.result)  # XLA tries its kernels out on the device.
    time = layer.unless_out_of_memory(lambda: time_steps(trainer.start(program, case))) if program else None
    return LoraRow(
        case=case.name,
        tokens=case.tokens,
        fits=time is not None,
        jax_moe_ms=time.milliseconds if time else None,
        floor_ms=round(floor_seconds * 1e3, 1),
        pure_jax_ms=None,
        tok_per_s=round(case.tokens / time.seconds) if time else None,
        peak_GB=_peak_gigabytes(program) if program else None,
        loss=time.first_loss if time else None,
        weights="seeded" if seeded else "trained",
    )


def _peak_gigabytes(program: Compiled) -> float | None:
    """Read the peak from XLA's plan. The allocator's own peak cannot be reset, so it may be another case's."""
    plan = program.memory_analysis()
    if plan is None:
        return None
    new_outputs = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return round((plan.argument_size_in_bytes + plan.temp_size_in_bytes + new_outputs + torch_peak_bytes()) / 1e9, 1)


class _RaggedMoE(nnx.Module):
    """The pure JAX baseline. All layers share one set of dense experts, so that the model fits."""

    def __init__(self, moe: MoE, weights: nnx.Variable) -> None:
        self.top_k = moe.top_k
        self.norm = moe.norm
        self.router = moe.router
        self.weights = weights
        self.router_lora = self.experts_lora = None

    def __call__(self, x: jax.Array, step: Step, expert_ids: None) -> tuple[jax.Array, jax.Array]:
        x = self.norm(x)
        logits, chosen = jax.lax.top_k(self.router(x, dtype=jnp.float32), self.top_k)
        return layer.ragged_layer(x, chosen, jax.nn.softmax(logits), self.weights.get_value()), chosen


def _pure_jax_milliseconds(model: Model, case: TrainingCase) -> float:
    model = _copy(model)
    dense = nnx.Variable(tuple(weight.astype(model.dtype) for weight in layer.dense_weights(model.config)))
    for block in model.blocks:
        block.moe = cast(MoE, _RaggedMoE(block.moe, dense))  # A block only calls it.

    trainer = _Trainer(model, case.targets)
    program = trainer.lower(case, layer.RAGGED_OPTIONS).compile()
    return time_steps(trainer.start(program, case)).milliseconds
