"""Shows where the GPU's time goes in the engine's steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bridge.tools import kernel_trace
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.engine.driver import Driver
from jax_moe.tools.bench.profile import parts
from jax_moe.tools.bench.profile.parts import Placed, Step
from jax_moe.tools.bench.rows import KernelRow, LaunchRow, Row, StepRow

_DECODE_TOKENS = 48
_SETTLING_SHARE = 4  # The first quarter of the decode steps is left out: they begin with prompts.
_TOP_KERNELS = 12


def rows(driver: Driver, name: str, case: Case, num_layers: int, lists_all_kernels: bool) -> Iterator[Row]:
    """Trace a prefill, a few decode steps of a case whose requests are alike, or the whole of any other case."""
    decodes = case.is_uniform and not case.is_prefill
    if decodes:
        case = case._replace(cached=True, new_tokens=min(case.new_tokens, _DECODE_TOKENS))
    driver.warm_up(case)

    kernels = kernel_trace.record(lambda: driver.run(case, "profiled"))
    steps = parts.split_into_steps(kernels, num_layers)
    if decodes:
        steps = steps[len(steps) // _SETTLING_SHARE :]
    yield step_row(name, steps)

    by_kernel = kernel_rows(name, [step.kernels for step in steps])
    if lists_all_kernels:
        yield from by_kernel
        yield from launch_rows(name, steps[len(steps) // 2])
    else:
        yield from by_kernel[:_TOP_KERNELS]


def microseconds_by_part(placed: Sequence[Placed]) -> dict[str, float]:
    """Add up each part's time. Where two kernels overlap, the time goes to the first, for which the other may wait."""
    totals: dict[str, float] = defaultdict(float)
    now = placed[0].kernel.start_us
    for kernel, part in placed:
        totals["idle"] += max(0, kernel.start_us - now)
        now = max(now, kernel.start_us)
        totals[part] += max(0, kernel.start_us + kernel.duration_us - now)
        now = max(now, kernel.start_us + kernel.duration_us)
    return totals


def step_row(name: str, steps: Sequence[Step]) -> StepRow:
    totals = microseconds_by_part([each for step in steps for each in step.kernels])

    def mean(total: float) -> float:
        return round(total / len(steps), 1)

    return StepRow(
        profile=name,
        steps=len(steps),
        step_us=mean(sum(totals.values())),
        experts_us=mean(totals["experts"]),
        router_us=mean(totals["router"]),
        dense_us=mean(totals["dense"]),
        attention_us=mean(totals["attention"]),
        head_us=mean(totals["head"]),
        sampler_us=mean(totals["sampler"]),
        idle_us=mean(totals["idle"]),
    )


def kernel_rows(name: str, steps: Sequence[Sequence[Placed]]) -> list[KernelRow]:
    """Return the kernels, slowest first. Each has its whole duration, so overlapping ones add up to over a step."""
    durations = defaultdict(list)
    for step in steps:
        for kernel, part in step:
            durations[kernel.name, part].append(kernel.duration_us)

    rows = [
        KernelRow(
            profile=name,
            part=part,
            calls=round(len(calls) / len(steps), 1),
            total_us=round(sum(calls) / len(steps), 1),
            kernel=kernel_name,
        )
        for (kernel_name, part), calls in durations.items()
    ]
    return sorted(rows, key=lambda row: row["total_us"], reverse=True)


def launch_rows(name: str, step: Step) -> Iterator[LaunchRow]:
    """Yield the launches of the last two layers, of which one has a window, and then those of the step's ending."""
    groups: list[tuple[int | None, list[Placed]]] = [*list(enumerate(step.layers))[-2:], (None, step.ending)]
    for layer, placed in groups:
        for kernel, part in placed:
            yield LaunchRow(
                profile=name,
                layer=layer,
                part=part,
                start_us=round(kernel.start_us - placed[0].kernel.start_us, 1),
                duration_us=round(kernel.duration_us, 1),
                kernel=kernel.name,
            )
