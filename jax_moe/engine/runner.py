"""Owns the engine's device memory, and launches steps without waiting for them.

XLA records its CUDA graph again, through Python, whenever a buffer of the forward pass has a new address. So that pass
touches only buffers that live as long as the runner: each is a weight, or is donated and comes back in place.
"""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from bridge.primitive import shapes_of
from jax_moe import kv_cache
from jax_moe.engine import batch, steps
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.scheduler import Plan
from jax_moe.engine.sizing import Options
from jax_moe.engine.steps import Hidden, Mode, Sampled
from jax_moe.model import Model
from jax_moe.params import SamplingParams
from jax_moe.sampling import GREEDY_BELOW, Scores


class Flight(NamedTuple):
    """A step that the device may still be running."""

    plan: Plan
    bucket: Bucket
    mode: Mode
    upload: jax.Array  # Held, so that what is allocated at each launch does not depend on timing.
    sampled: Sampled
    prompt_scores: Scores | None
    expert_ids: jax.Array | None


def mode_of(requests: Iterable[SamplingParams]) -> Mode:
    random = filtered = logprobs = False
    for params in requests:
        if params.temperature >= GREEDY_BELOW:
            random = True
            filtered |= params.top_k > 0 or params.top_p < 1
        logprobs |= params.logprobs is not None
    return Mode(random, filtered, logprobs)


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(buffer: jax.Array, values: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(buffer, values, (0,))


# The model comes as flat leaves, which `jit` dispatches many times faster than a module. The last argument of each
# function only lends its memory to the result.
def _forward(tree: Any, limits: Limits, bucket: Bucket, weights: Any, inbox: Any, last: Any, pools: Any, _: Any) -> Any:
    return steps.forward(tree.unflatten(weights), batch.unpack(inbox, bucket, limits), last, pools)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=(7, 8), keep_unused=True)
def _sample(
    static: Any, limits: Limits, bucket: Bucket, mode: Mode, head: Any, inbox: Any, hidden: Any, last: Any, _: Any
) -> Any:
    config, tree = static
    return steps.sample(config, tree.unflatten(head), batch.unpack(inbox, bucket, limits), hidden, last, mode)


@functools.partial(jax.jit, static_argnums=0)
def _score_tiles(tree: Any, head: Any, hidden: Hidden, targets: jax.Array) -> Scores:
    return steps.score_tiles(tree.unflatten(head), hidden, targets)


_CAPTURED, _UNCAPTURED = (
    jax.jit(_forward, static_argnums=(0, 1, 2), donate_argnums=(6, 7), keep_unused=True, compiler_options=options)
    for options in (None, {"xla_gpu_enable_command_buffer": ""})
)


class Runner:
    """Its model is one rank's part, on one device."""

    def __init__(self, model: Model, limits: Limits, options: Options) -> None:
        self.limits, self._config, self._dtype = limits, model.config, model.dtype
        self._device = jax.local_devices()[0]
        self._weights, self._tree = jax.tree.flatten(model)
        self._head, self._head_tree = jax.tree.flatten(model.head)
        self._forward = _UNCAPTURED if options.enforce_eager else _CAPTURED
        self._returns_routing = options.enable_return_routed_experts
        self._compiled: set[tuple[Bucket, Mode | None]] = set()
        self.release()

    def release(self) -> None:
        """Give up all device memory but the weights."""
        self._pools: tuple[kv_cache.Pool, ...] = ()
        self._buffers: dict[Bucket, tuple[jax.Array, Hidden]] = {}
        self._spare_results: dict[tuple[Bucket, bool], list[Sampled]] = {}

    def allocate(self) -> None:
        if not self._pools:
            sizes = self.limits.pages, self.limits.page_size, self.limits.seats
            self._pools = kv_cache.allocate(self._config, self._dtype, *sizes, self._device)
            self._last_tokens = self._zeros((self.limits.seats,), np.int32)

    def set_weights(self, model: Model) -> None:
        """Nothing compiles, since weights are operands."""
        weights = jax.tree.leaves(model)
        if model.config != self._config or shapes_of(weights) != shapes_of(self._weights):
            raise ValueError("the new weights differ from the LLM's in architecture, dtype, backend or number of ranks")
        self._weights, self._head = weights, jax.tree.leaves(model.head)

    def is_compiled(self, bucket: Bucket) -> bool:
        return (bucket, None) in self._compiled

    def compile(self, buckets: list[Bucket], modes: Iterable[Mode], progress: bool) -> None:
        """Compile ahead, on all cores. A new executable also evicts the others' graphs, so it is best done at once."""
        jobs = [(bucket, mode) for mode in (None, *modes) for bucket in buckets if (bucket, mode) not in self._compiled]
        if not jobs:
            return
        bar = tqdm(total=len(jobs), desc="Compiling", unit="shape", disable=None if progress else True, leave=False)
        with bar, ThreadPoolExecutor(os.cpu_count()) as pool:
            # Tracing holds the GIL, so it stays on this thread while the others compile.
            for future in [pool.submit(self._lower(*job).compile) for job in jobs]:
                future.result()
                bar.update()
        self._compiled.update(jobs)

    def launch(self, plan: Plan, bucket: Bucket) -> Flight:
        mode = mode_of(row.request.params for rows in plan for row in rows)
        inbox, hidden = self._buffers_of(bucket)
        spares = self._spares(bucket, mode)

        upload = jax.device_put(batch.pack(plan, bucket, self.limits, self._config.vocab_size), self._device)
        inbox = _overwrite(inbox, upload)
        hidden, self._pools = self._forward(*self._forward_args(bucket, inbox, hidden))
        self._buffers[bucket] = inbox, hidden
        sampled, self._last_tokens = _sample(*self._sample_args(bucket, mode, inbox, hidden, spares.pop()))
        for array in jax.tree.leaves(sampled):
            array.copy_to_host_async()
        expert_ids = jnp.copy(hidden.expert_ids) if self._returns_routing else None
        return Flight(plan, bucket, mode, upload, sampled, self._score_prompts(plan, bucket, hidden), expert_ids)

    def collect(self, flight: Flight) -> tuple[Any, Any, Any]:
        """Wait for a step. Returns its `sampled`, `prompt_scores` and `expert_ids` as NumPy arrays."""
        results = jax.tree.map(np.array, (flight.sampled, flight.prompt_scores, flight.expert_ids))
        self._spares(flight.bucket, flight.mode).append(flight.sampled)
        return results

    def _score_prompts(self, plan: Plan, bucket: Bucket, hidden: Hidden) -> Scores | None:
        if all(row.request.params.prompt_logprobs is None for row in plan.tiles):
            return None
        targets = np.zeros((bucket.tiles, self.limits.tile), np.int32)
        for index, (request, start, length, _) in enumerate(plan.tiles):
            following = request.tokens[start + 1 : start + 1 + length]
            targets[index, : len(following)] = following
        return _score_tiles(self._head_tree, self._head, hidden, targets)

    def _lower(self, bucket: Bucket, mode: Mode | None) -> jax.stages.Lowered:
        buffers = self._buffers_of(bucket)
        if mode is None:
            return self._forward.lower(*self._forward_args(bucket, *buffers))
        return _sample.lower(*self._sample_args(bucket, mode, *buffers, self._spares(bucket, mode)[0]))

    def _forward_args(self, bucket: Bucket, inbox: jax.Array, hidden: Hidden) -> tuple[Any, ...]:
        return self._tree, self.limits, bucket, self._weights, inbox, self._last_tokens, self._pools, hidden

    def _sample_args(self, bucket: Bucket, mode: Mode, inbox: jax.Array, hidden: Hidden, spare: Any) -> tuple[Any, ...]:
        static = self._config, self._head_tree
        return static, self.limits, bucket, mode, self._head, inbox, hidden, self._last_tokens, spare

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.device_put(np.zeros(shape, dtype), self._device, may_alias=False)

    def _buffers_of(self, bucket: Bucket) -> tuple[jax.Array, Hidden]:
        if bucket not in self._buffers:
            config, tokens = self._config, bucket.decodes + bucket.tiles * self.limits.tile
            states = self._zeros((tokens, config.hidden_size), self._dtype)
            expert_ids = self._zeros((tokens, len(config.windows), config.top_k), np.int32)
            inbox = self._zeros((batch.size(bucket, self.limits),), np.int32)
            self._buffers[bucket] = inbox, Hidden(states, expert_ids)
        return self._buffers[bucket]

    def _spares(self, bucket: Bucket, mode: Mode) -> list[Sampled]:
        """Result buffers that no step in flight uses. There are two, as one step runs while the last is read."""
        key = bucket, mode.logprobs
        if key not in self._spare_results:
            shapes, _ = _sample.eval_shape(*self._sample_args(bucket, mode, *self._buffers_of(bucket), None))
            self._spare_results[key] = [jax.tree.map(lambda x: self._zeros(x.shape, x.dtype), shapes) for _ in range(2)]
        return self._spare_results[key]
