"""The rows that the benchmarks report. Their keys are the fields of `--json`."""

import logging
from collections.abc import Iterator, Mapping
from typing import NotRequired, TypedDict

logger = logging.getLogger(__name__)

Row = Mapping[str, object]


def or_failure(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows of one case. If the case raises, yield its error as a row, so that the later cases still run."""
    try:
        yield from rows
    except Exception as error:
        # A ValueError is a refusal, which explains itself.
        logger.error("The %s case failed: %s", name, error, exc_info=not isinstance(error, ValueError))
        yield {"case": name, "error": " ".join(str(error).split()) or type(error).__name__}


class DeviceRow(TypedDict):
    device: str
    copy_GB_per_s: int
    matmul_TFLOP_per_s: float


class LayerRow(TypedDict):
    """A time is None if its implementation ran out of memory."""

    tokens: int
    experts: int
    experts_used: float
    floor_us: float
    jax_moe_us: float | None
    pure_jax_us: float | None
    weights: str


class EngineRow(TypedDict):
    case: str
    requests: int
    tok_per_s: int
    steady_tok_per_s: int | None  # After cached prompts: without the time that the first tokens take.
    floor_tok_per_s: int | None
    ms: float
    cached: float | None  # Of the tokens that an earlier call had computed, the share that the cache had.
    preemptions: int  # While it was timed. With any, the case does not fit the cache.
    compiles: int  # In the same time.
    python_calls: int  # The MoE layers that ran Python meanwhile, instead of replaying from a CUDA graph.
    experts: int
    ranks: int
    weights_GB: float
    weights: str
    lossy: str | None  # The names of the lossy options that were on.
    # With the routed experts.
    experts_used: NotRequired[float]  # In one layer and decode step.
    even_routing: NotRequired[float]  # What that would be if every token chose at random.
    # With speculation. The floor is still that of one token a step.
    acceptance: NotRequired[str]  # "synthetic" or "real".
    acceptance_length: NotRequired[float]  # In the timed run.
    drafts: NotRequired[int]  # The runs of draft tokens that it verified.
    peer_tok_per_s: NotRequired[int]
    ratio: NotRequired[float]  # Ours over the peer's.


class PeerRow(TypedDict):
    case: str
    requests: int
    peer: str  # Its name and version.
    peer_tok_per_s: int
    peer_steady_tok_per_s: int | None
    peer_ms: float
    cached: float | None
    experts: int
    lossy: str | None
    acceptance_length: NotRequired[float]  # With speculation, in the timed run.


class ReadyRow(TypedDict):
    case: str
    start: str  # The first, or the second.
    seconds: float


class StepRow(TypedDict):
    """The mean time of the traced steps, in parts that add up to `step_us`."""

    profile: str  # The case.
    steps: int
    step_us: float
    experts_us: float
    router_us: float
    dense_us: float
    attention_us: float
    head_us: float
    sampler_us: float
    idle_us: float


class KernelRow(TypedDict):
    """All calls of one kernel in one part of a step. Both figures are means for a step."""

    profile: str
    part: str
    calls: float
    total_us: float
    kernel: str


class LaunchRow(TypedDict):
    """One call of a kernel."""

    profile: str
    layer: int | None  # None after the last layer.
    part: str
    start_us: float  # Since the layer's first kernel began.
    duration_us: float
    kernel: str


class ExchangeRow(TypedDict):
    exchange: str
    ranks: int
    tokens_per_rank: int
    dispatch_us: float
    combine_us: float
    captured: bool
    shared_card: bool


class LoraRow(TypedDict):
    """A time is None if its step ran out of memory, or was left out."""

    case: str
    tokens: int
    fits: bool
    jax_moe_ms: float | None
    floor_ms: float
    pure_jax_ms: float | None
    tok_per_s: int | None
    peak_GB: float | None  # For a step that does not fit, what it would need.
    loss: float | None  # Of the first step.
    weights: str
    peer_ms: NotRequired[float]
    ratio: NotRequired[float]  # Our speed over the peer's.


class LoraPeerRow(TypedDict):
    case: str
    tokens: int
    fits: bool
    peer_ms: float | None
    peer_tok_per_s: int | None
    peak_GB: float | None
    loss: float | None
    trainer: str  # The libraries and their versions.
    settings: str  # Those that ran, or else the last that were tried.


class TinkerStepRow(TypedDict):
    case: str
    tinker_ms: float  # Of `forward_backward` and `optim_step`, through the SDK.
    direct_ms: float | None  # None if it ran out of memory.
    ratio: float | None  # The server's speed over the direct step's.
    loss: float  # Of the first step.


class TinkerLoopRow(TypedDict):
    case: str
    rollouts: int
    sample_s: float
    train_s: float
    update_to_token_s: float  # From the end of `optim_step` to the first token of the new weights.
    logprob_gap: float  # Between the sampler and the trainer: the mean over the sampled tokens.


class TrainingStepRow(TypedDict):
    """The time of one traced step, in parts that add up to `step_ms`."""

    profile: str  # The case.
    step_ms: float
    experts_forward_ms: float
    experts_backward_ms: float
    dense_ms: float
    attention_ms: float
    head_ms: float  # With the loss.
    rest_ms: float
    idle_ms: float
