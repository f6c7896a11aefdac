"""Shows where the GPU's time goes in a training step."""

from collections.abc import Callable, Iterator, Sequence

from bridge.tools import kernel_trace
from bridge.tools.kernel_trace import Kernel
from jax_moe.tools.bench.profile import engine_step, parts
from jax_moe.tools.bench.rows import Row, TrainingStepRow

_TOP_KERNELS = 20


def rows(step: Callable[[], float], name: str, lists_all_kernels: bool) -> Iterator[Row]:
    def two_steps() -> None:
        step()
        step()

    # The first of them is left out, since the profiler slows a graph's first launch.
    kernels = kernel_trace.record(two_steps)
    yield from rows_of_trace(kernels[len(kernels) // 2 :], name, lists_all_kernels)


def rows_of_trace(kernels: Sequence[Kernel], name: str, lists_all_kernels: bool) -> Iterator[Row]:
    placed = parts.place_training_step(kernels)
    totals = engine_step.microseconds_by_part(placed)

    def milliseconds(microseconds: float) -> float:
        return round(microseconds / 1e3, 2)

    yield TrainingStepRow(
        profile=name,
        step_ms=milliseconds(sum(totals.values())),
        experts_forward_ms=milliseconds(totals["experts"]),
        experts_backward_ms=milliseconds(totals["backward"]),
        dense_ms=milliseconds(totals["dense"]),
        attention_ms=milliseconds(totals["attention"]),
        head_ms=milliseconds(totals["head"]),
        rest_ms=milliseconds(totals["rest"]),
        idle_ms=milliseconds(totals["idle"]),
    )
    yield from engine_step.kernel_rows(name, [placed])[: None if lists_all_kernels else _TOP_KERNELS]
