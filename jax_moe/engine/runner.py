"""Owns the engine's device memory, and launches steps without waiting for them.

XLA records its CUDA graph again, through Python, whenever a buffer of the forward pass has a new address. So that pass
touches only buffers that live as long as the runner: each is a weight, or is donated and comes back in place.
"""

import os
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from bridge.interop import shapes_of
from jax_moe.engine import batch, programs
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.scheduler import Plan
from jax_moe.engine.sizing import Options
from jax_moe.engine.steps import Hidden, Mode, Sampled, SlotState
from jax_moe.model import Model
from jax_moe.ops import kv_cache
from jax_moe.ops.sampling import GREEDY_BELOW, TokenLogprobs
from jax_moe.sampling_params import SamplingParams


class PendingStep(NamedTuple):
    """A step, or a burst of them, that the device may still be running."""

    plan: Plan
    bucket: Bucket
    mode: Mode
    sampled: Sampled
    prompt_scores: TokenLogprobs | None
    expert_ids: jax.Array | None
    burst: bool = False  # Then `sampled` has one more axis in front.


def mode_of(requests: Iterable[SamplingParams]) -> Mode:
    random = filtered = logprobs = penalties = False
    for params in requests:
        if params.temperature >= GREEDY_BELOW:
            random = True
            filtered |= params.top_k > 0 or params.top_p < 1
        logprobs |= params.logprobs is not None
        penalties |= params.penalised
    return Mode(random, filtered, logprobs, penalties)


class Runner:
    """Its model is one rank's part, on one device."""

    def __init__(self, model: Model, limits: Limits, options: Options) -> None:
        self.limits, self._config, self._dtype = limits, model.config, model.dtype
        self._device = jax.local_devices()[0]
        self._weights, self._tree = jax.tree.flatten(model)
        self._head, self._head_tree = jax.tree.flatten(model.head)
        self._eager = options.enforce_eager
        self._returns_routing = options.enable_return_routed_experts
        self._modes: dict[Bucket, set[Mode]] = {}  # Of the buckets that are compiled.
        self._burst_modes: set[Mode] = set()
        self.precompiled = False  # Whether a step takes a sampler that does more than it needs, rather than compile.
        self.release()

    def release(self) -> None:
        """Give up all device memory but the weights."""
        self._pools: tuple[kv_cache.Pool, ...] = ()
        self._hidden: dict[Bucket, Hidden] = {}
        self._spare_results: dict[tuple[Bucket, bool], list[Sampled]] = {}
        self._burst_results: list[Sampled] = []
        self._counts: jax.Array | None = None
        self._uploads: deque[jax.Array] = deque()
        self._host_copy: np.ndarray = np.zeros(0)

    def allocate(self) -> None:
        if not self._pools:
            limits = self.limits
            sizes = limits.pages, limits.page_size, limits.rings
            self._pools = kv_cache.allocate(self._config, self._dtype, *sizes, self._device)
            self._last_tokens = self._zeros((limits.slots,), np.int32)
            size = batch.size(Bucket(limits.slots, limits.chunks), limits)
            self._device_batch, *uploads = (self._zeros((size,), np.int32) for _ in range(3))
            self._uploads.extend(uploads)
            if limits.burst > 1:  # The graph writes the first, and the others take turns to carry it to the host.
                for _ in range(3):
                    tokens, used = self._zeros((limits.burst, 1), np.int32), self._zeros((limits.burst,), np.float32)
                    self._burst_results.append(Sampled(tokens, used, None))

    def set_weights(self, model: Model) -> None:
        """Nothing compiles, since weights are operands."""
        weights = jax.tree.leaves(model)
        if model.config != self._config or shapes_of(weights) != shapes_of(self._weights):
            raise ValueError("the new weights differ from the LLM's in architecture, dtype, backend or number of ranks")
        self._weights, self._head = weights, jax.tree.leaves(model.head)

    def is_compiled(self, bucket: Bucket) -> bool:
        return bucket in self._modes

    def compile(self, buckets: list[Bucket], modes: Collection[Mode], progress: bool, scores: bool = False) -> None:
        """Compile ahead, on all cores. A new executable also evicts the others' graphs, so it is best done at once."""
        self.allocate()
        jobs: list[tuple[Any, tuple[Any, ...]]] = []
        for bucket in reversed(buckets):  # The slowest first.
            if bucket not in self._modes:
                jobs.append((self._forward(bucket), self._forward_args(bucket)))
            if scores and bucket.chunks:
                jobs.append((programs.score_chunks, self._score_args(Plan([], []), bucket)))
        bursts = {mode for mode in modes if self.bursts(mode) and programs.SINGLE_DECODE in buckets} - self._burst_modes
        jobs += [(programs.burst, self._burst_args(mode)) for mode in bursts]
        for bucket in buckets:
            for mode in set(modes) - self._modes.get(bucket, set()):
                jobs.append((programs.sample, self._sample_args(bucket, mode, self._spares(bucket, mode)[0])))
        if not jobs:
            return
        bar = tqdm(total=len(jobs), desc="Compiling", unit="shape", disable=None if progress else True, leave=False)
        with bar, ThreadPoolExecutor(os.cpu_count()) as pool:
            # Tracing holds the GIL, so it stays on this thread while the others compile.
            futures = [pool.submit(function.lower(*args).compile) for function, args in jobs]
            for future in futures:
                future.result()
                bar.update()
        for bucket in buckets:
            self._modes.setdefault(bucket, set()).update(modes)
        self._burst_modes |= bursts

    def bursts(self, mode: Mode) -> bool:
        return self.limits.burst > 1 and mode.bursts

    def launch(self, plan: Plan, bucket: Bucket, mode: Mode) -> PendingStep:
        self.allocate()
        if self.precompiled:
            mode = min((each for each in self._modes[bucket] if each.covers(mode)), key=sum)
        spare = self._spares(bucket, mode).pop()

        self._send(batch.pack(plan, bucket, self.limits, self._config.vocab_size), bucket)
        hidden, self._pools = self._forward(bucket)(*self._forward_args(bucket))
        self._hidden[bucket] = hidden
        self._device_batch, sampled, (self._last_tokens, counts) = programs.sample(
            *self._sample_args(bucket, mode, spare)
        )
        self._counts = counts if mode.penalties else self._counts
        jax.copy_to_host_async(sampled)

        scored = any(row.request.params.prompt_logprobs is not None for row in plan.chunks)
        prompt_scores = programs.score_chunks(*self._score_args(plan, bucket)) if scored else None
        expert_ids = jnp.copy(hidden.expert_ids) if self._returns_routing else None
        return PendingStep(plan, bucket, mode, sampled, prompt_scores, expert_ids)

    def launch_burst(self, plan: Plan, mode: Mode) -> PendingStep:
        self.allocate()
        packed = batch.pack(plan, programs.SINGLE_DECODE, self.limits, self._config.vocab_size)
        self._send(packed, programs.SINGLE_DECODE, self.limits.burst)
        self._device_batch, self._last_tokens, self._pools, written = programs.burst(*self._burst_args(mode))
        _, spare, in_flight = self._burst_results
        sampled = jax.copy_to_host_async(programs.copy(written, spare))
        self._burst_results = [written, in_flight, sampled]
        return PendingStep(plan, programs.SINGLE_DECODE, mode, sampled, None, None, burst=True)

    def collect(self, pending: PendingStep) -> list[tuple[Any, Any, Any]]:
        """Wait for a launch. Returns each step's `sampled`, `prompt_scores` and `expert_ids` as NumPy arrays."""
        results = jax.tree.map(np.array, (pending.sampled, pending.prompt_scores, pending.expert_ids))
        if pending.burst:
            return [(Sampled(tokens, used, None), None, None) for tokens, used in zip(*results[0][:2], strict=True)]
        self._spares(pending.bucket, pending.mode).append(pending.sampled)
        return [results]

    def _send(self, packed: np.ndarray, bucket: Bucket, steps: int = 1) -> None:
        if not np.array_equal(packed, self._host_copy):
            # Uploads have one size, and each takes the place of one that has landed, so the free memory never moves.
            self._uploads.popleft().delete()
            self._uploads.append(
                jax.device_put(np.pad(packed, (0, len(self._device_batch) - len(packed))), self._device)
            )
            self._device_batch = programs.overwrite(self._device_batch, self._uploads[-1])
        self._host_copy = batch.advance(packed, bucket, steps)

    def _forward(self, bucket: Bucket) -> Any:
        return programs.forward(not bucket.chunks, self._eager)

    def _forward_args(self, bucket: Bucket) -> tuple[Any, ...]:
        operands = self._weights, self._device_batch, self._last_tokens, self._pools, self._hidden_of(bucket)
        return self._tree, self.limits, bucket, *operands

    def _burst_args(self, mode: Mode) -> tuple[Any, ...]:
        state = self._device_batch, self._last_tokens, self._pools, self._burst_results[0]
        return self._tree, self.limits, mode, self._weights, state

    def _sample_args(self, bucket: Bucket, mode: Mode, spare: Sampled | None) -> tuple[Any, ...]:
        if mode.penalties and self._counts is None:
            self._counts = jnp.zeros((self.limits.slots, self._config.vocab_size), jnp.int32, device=self._device)
        slots = SlotState(self._last_tokens, self._counts if mode.penalties else None)
        static = (self._config, self._head_tree), self.limits, bucket, mode
        return *static, self._head, self._device_batch, self._hidden_of(bucket), slots, spare

    def _score_args(self, plan: Plan, bucket: Bucket) -> tuple[Any, ...]:
        targets = np.zeros((bucket.chunks, self.limits.chunk), np.int32)
        for index, (request, start, length, *_) in enumerate(plan.chunks):
            following = request.tokens[start + 1 : start + 1 + length]
            targets[index, : len(following)] = following
        return self._head_tree, self._head, self._hidden_of(bucket), targets

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.device_put(np.zeros(shape, dtype), self._device, may_alias=False)

    def _hidden_of(self, bucket: Bucket) -> Hidden:
        if bucket not in self._hidden:
            config, tokens = self._config, bucket.decodes + bucket.chunks * self.limits.chunk
            states = self._zeros((tokens, config.hidden_size), self._dtype)
            self._hidden[bucket] = Hidden(states, self._zeros((tokens, len(config.windows), config.top_k), np.int32))
        return self._hidden[bucket]

    def _spares(self, bucket: Bucket, mode: Mode) -> list[Sampled]:
        """Result buffers that no step in flight uses. There are two, as one step runs while the last is read."""
        key = bucket, mode.logprobs
        if key not in self._spare_results:
            _, shapes, _ = programs.sample.eval_shape(*self._sample_args(bucket, Mode(logprobs=mode.logprobs), None))
            self._spare_results[key] = [jax.tree.map(lambda x: self._zeros(x.shape, x.dtype), shapes) for _ in range(2)]
        return self._spare_results[key]
