"""All the engine's device memory but the weights.

XLA records its CUDA graph again, through Python, whenever a buffer of the forward pass has a new address. So that pass
touches only weights and these buffers, each of which is donated to the program that writes it and comes back in place.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge.interop import WritableArray
from jax_moe.engine import programs, token_options
from jax_moe.engine.batch import Layout
from jax_moe.engine.drafters import Drafter
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.request import Request
from jax_moe.engine.scheduler import Save
from jax_moe.engine.steps import Hidden, SlotState, StepOutput
from jax_moe.engine.uploads import Uploader
from jax_moe.ops import edits
from jax_moe.ops.kv_cache import CacheSpec
from jax_moe.ops.logprobs import TokenLogprobs
from jax_moe.ops.step import NO_RING
from jax_moe.sampling_params import MAX_LOGPROBS, SamplerTier, SamplerVariant
from jax_moe.validation import ceil_div

_RINGS_AT_ONCE = 16  # That one launch copies.
# The largest batch has megabytes, which take the host too long for a short step. So a batch is padded only to one of
# these fractions of it. Each has a program of its own.
_UPLOAD_DIVISORS = (256, 12, 1)


class Buffers:
    def __init__(self, spec: CacheSpec, limits: Limits, drafter: Drafter | None, returns_routing: bool) -> None:
        self._spec = spec
        self._limits = limits
        self._drafter = drafter
        self._returns_routing = returns_routing
        self._device = jax.local_devices()[0]

        self.caches = spec.allocate(limits.pages, limits.rings, self._device)
        self._slots = SlotState(self._zeros(limits.slots), self._zeros(limits.slots))
        if drafter:
            memory = drafter.allocate(limits.pages, limits.page_size, limits.slots, self._device)
            self._slots = self._slots._replace(drafts=self._zeros(limits.slots, limits.drafts), drafter_memory=memory)

        size = Layout.of(limits.largest_bucket, limits).size
        self.batch = self._zeros(size)
        self._host_copy = np.zeros(0, np.int32)  # Of what `batch` holds.
        upload_sizes = [ceil_div(size, divisor) for divisor in _UPLOAD_DIVISORS]
        self._batches = {each: Uploader(np.zeros(each, np.int32), self._device) for each in upload_sizes}
        self._ring_copies = Uploader(np.zeros((_RINGS_AT_ONCE, len(Save._fields)), np.int32), self._device)

        # So that these compile now.
        for each in upload_sizes:
            self.upload(np.zeros(each, np.int32))
        if limits.snapshots:
            self.save_snapshots([Save(0, NO_RING, 0)])

        # The full tier's. They are allocated when it is first used.
        self._token_options: Uploader | None = None
        self._allowed: dict[int, WritableArray] = {}  # By the number of rows.
        self._restricted: set[int] = set()  # Those of them that do not allow every token.

        self.hidden: dict[Bucket, Hidden] = {}
        # By the bucket, and by whether it has logprobs.
        self.outputs: dict[tuple[Bucket, bool], StepOutput] = {}
        # A multi-step launch writes here, since the one before may still be on its way to the host in `outputs`.
        self.loop_outputs: dict[tuple[Bucket, bool], StepOutput] = {}

    def upload(self, packed: np.ndarray) -> None:
        if np.array_equal(packed, self._host_copy):
            return
        self._host_copy = packed

        size = min(each for each in self._batches if each >= len(packed))
        padded = np.pad(packed, (0, size - len(packed)))
        self.batch = programs.overwrite(self._batches[size].upload(padded), self.batch)

    def save_snapshots(self, saves: Sequence[Save]) -> None:
        """With drafts, only the device knows which step reaches a chunk's end. It leaves out the other saves."""
        lengths = self._slots.lengths if self._drafter else None
        rings = np.array(saves, np.int32)
        padded = np.pad(rings, ((0, -len(rings) % _RINGS_AT_ONCE), (0, 0)), constant_values=NO_RING)
        for some in padded.reshape(-1, _RINGS_AT_ONCE, len(Save._fields)):
            self.caches = programs.copy_rings(self._ring_copies.upload(some), lengths, self.caches)

    def upload_token_options(self, request: Request) -> None:
        assert request.slot is not None
        self._set_token_options(request.slot, token_options.pack(request, self._spec.config.vocab_size))

    def _set_token_options(self, slot: int, row: np.ndarray) -> None:
        assert self._token_options is not None
        rows = programs.set_row(slot, self._token_options.upload(row), self._slots.token_options)
        self._slots = self._slots._replace(token_options=rows)

    def allowed(self, rows: int, token_sets: np.ndarray | None) -> jax.Array:
        """The tokens that each row may draw: those of `token_sets`, or all. No sampler may still be running."""
        allowed = self._allowed[rows]
        if token_sets is not None:
            self._restricted.add(rows)
            allowed.write(token_sets)
        elif rows in self._restricted:
            self._restricted.remove(rows)
            allowed.write(np.full(allowed.array.shape, edits.ALL_TOKENS, np.int32))
        return allowed.array

    def slots(self, tier: SamplerTier = SamplerTier.GREEDY) -> SlotState:
        """With the counts and token options only for the tier that reads them."""
        return self._slots if tier == SamplerTier.FULL else self._slots._replace(counts=None, token_options=None)

    def set_slots(self, slots: SlotState) -> None:
        if slots.counts is None:
            slots = slots._replace(counts=self._slots.counts, token_options=self._slots.token_options)
        self._slots = slots

    def prepare(self, bucket: Bucket, variant: SamplerVariant) -> None:
        """Allocate what a step of this kind needs, unless an earlier one has."""
        layout = Layout.of(bucket, self._limits)

        if variant.tier == SamplerTier.FULL:
            self._prepare_full_tier(bucket.draws)

        if bucket not in self.hidden:
            self.hidden[bucket] = self._empty_hidden(layout.tokens)

        key = (bucket, variant.logprobs)
        if key not in self.outputs:
            self.outputs[key] = self._empty_output(bucket.steps * layout.width, layout, variant.logprobs)
            if bucket.steps > 1:
                self.loop_outputs[key] = self._empty_output(bucket.steps, layout, variant.logprobs)

    def _prepare_full_tier(self, rows: int) -> None:
        vocab = self._spec.config.vocab_size
        if self._token_options is None:
            row = np.zeros(token_options.row_size(vocab), np.int32)
            self._token_options = Uploader(row, self._device)
            self._slots = self._slots._replace(
                counts=jnp.zeros((self._limits.slots, vocab), jnp.int32, device=self._device),
                token_options=self._zeros(self._limits.slots, len(row)),
            )
            self._set_token_options(0, row)  # So that it compiles now.
        if rows not in self._allowed:
            everything = np.full((rows, edits.set_words(vocab)), edits.ALL_TOKENS, np.int32)
            self._allowed[rows] = WritableArray(everything, self._device)

    def _empty_hidden(self, tokens: int) -> Hidden:
        config = self._spec.config

        def states() -> jax.Array:
            return self._zeros(tokens, config.hidden_size, dtype=self._spec.dtype)

        features = states() if self._drafter and self._drafter.needs_features else None
        return Hidden(states(), self._zeros(tokens, config.num_layers, config.top_k), features)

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
        tokens = layout.tokens // layout.width
        routing = self._zeros(steps, tokens, config.num_layers, config.top_k) if self._returns_routing else None
        return StepOutput(self._zeros(steps, layout.rows), logprobs, routing)

    def _zeros(self, *shape: int, dtype: DTypeLike = np.int32) -> jax.Array:
        return jax.device_put(np.zeros(shape, dtype), self._device, may_alias=False)
