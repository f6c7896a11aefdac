"""All the engine's device memory but the weights.

XLA records its CUDA graph again, through Python, whenever a buffer of the forward pass has a new address. So that pass
touches only weights and these buffers, each of which is donated to the program that writes it and comes back in place.
"""

from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe.engine import programs
from jax_moe.engine.batch import Layout
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.steps import Hidden, SlotState, StepOutput
from jax_moe.ops.kv_cache import CacheSpec
from jax_moe.ops.logprobs import TokenLogprobs
from jax_moe.sampling_params import MAX_LOGPROBS, SamplerTier, SamplerVariant


class Buffers:
    def __init__(self, spec: CacheSpec, limits: Limits, returns_routing: bool) -> None:
        self._spec = spec
        self._limits = limits
        self._returns_routing = returns_routing
        self._device = jax.local_devices()[0]

        self.caches = spec.allocate(limits.pages, limits.rings, self._device)
        self._slots = SlotState(self._zeros(limits.slots), self._zeros(limits.slots))

        size = Layout.of(limits.largest_bucket, limits).size
        self.batch = self._zeros(size)
        self._host_copy = np.zeros(0, np.int32)  # Of what `batch` holds.
        self._uploads = deque([self._zeros(size), self._zeros(size)])

        self.hidden: dict[Bucket, Hidden] = {}
        # By the bucket, and by whether it has logprobs.
        self.outputs: dict[tuple[Bucket, bool], StepOutput] = {}
        # A multi-step launch writes here, since the one before may still be on its way to the host in `outputs`.
        self.loop_outputs: dict[tuple[Bucket, bool], StepOutput] = {}

    def upload(self, packed: np.ndarray) -> None:
        if np.array_equal(packed, self._host_copy):
            return
        self._host_copy = packed

        # Uploads have one size, and each takes the place of one that has been read, so the free memory never moves.
        self._uploads.popleft().delete()
        self._uploads.append(jax.device_put(np.pad(packed, (0, len(self.batch) - len(packed))), self._device))
        self.batch = programs.overwrite(self._uploads[-1], self.batch)

    def slots(self, tier: SamplerTier = SamplerTier.GREEDY) -> SlotState:
        """With the counts only for the tier that reads them."""
        return self._slots if tier == SamplerTier.FULL else self._slots._replace(counts=None)

    def set_slots(self, slots: SlotState) -> None:
        self._slots = slots._replace(counts=self._slots.counts) if slots.counts is None else slots

    def prepare(self, bucket: Bucket, variant: SamplerVariant) -> None:
        """Allocate what a step of this kind needs, unless an earlier one has."""
        config = self._spec.config
        layout = Layout.of(bucket, self._limits)

        if variant.tier == SamplerTier.FULL and self._slots.counts is None:
            counts = jnp.zeros((self._limits.slots, config.vocab_size), jnp.int32, device=self._device)
            self._slots = self._slots._replace(counts=counts)

        if bucket not in self.hidden:
            states = self._zeros(layout.tokens, config.hidden_size, dtype=self._spec.dtype)
            self.hidden[bucket] = Hidden(states, self._zeros(layout.tokens, config.num_layers, config.top_k))

        key = (bucket, variant.logprobs)
        if key not in self.outputs:
            self.outputs[key] = self._empty_output(bucket.steps, layout, variant.logprobs)
            if bucket.steps > 1:
                self.loop_outputs[key] = self._empty_output(bucket.steps, layout, variant.logprobs)

    def _empty_output(self, steps: int, layout: Layout, with_logprobs: bool) -> StepOutput:
        config = self._spec.config
        logprobs = None
        if with_logprobs:
            top = min(MAX_LOGPROBS, config.vocab_size)
            logprobs = TokenLogprobs(
                logprob=self._zeros(steps, layout.rows, dtype=np.float32),
                rank=self._zeros(steps, layout.rows),
                top_ids=self._zeros(steps, layout.rows, top),
                top_logprobs=self._zeros(steps, layout.rows, top, dtype=np.float32),
            )
        routing = self._zeros(steps, layout.tokens, config.num_layers, config.top_k) if self._returns_routing else None
        return StepOutput(self._zeros(steps, layout.rows), logprobs, routing)

    def _zeros(self, *shape: int, dtype: DTypeLike = np.int32) -> jax.Array:
        return jax.device_put(np.zeros(shape, dtype), self._device, may_alias=False)
