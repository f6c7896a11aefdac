"""All the engine's device memory but the weights.

XLA records its CUDA graph again, through Python, whenever a buffer of the forward pass has a new address. So a step
allocates nothing: it touches only weights and these buffers, each of which is donated to the program that writes it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge.interop import WritableArray
from jax_moe.config import ModelConfig
from jax_moe.engine.device import inputs, token_options
from jax_moe.engine.device.forward import Hidden, SlotState
from jax_moe.engine.device.inputs import Inputs, InputWriter
from jax_moe.engine.device.sample import SUMMARY_FIELDS, Sampled, SamplerState
from jax_moe.engine.device.uploads import Uploader
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.scheduler import Plan
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.ops.attention.cache import KVCache
from jax_moe.ops.sampling import edits
from jax_moe.ops.sampling.logprobs import TokenLogprobs
from jax_moe.sampling_params import MAX_LOGPROBS, SamplerTier, SamplerVariant

_UPLOAD_SIZES = (4096, 2**15)  # In changed entries. The second holds a step of prompts, and is too slow for a decode.

OutputKey = tuple[int, int, int, bool]  # Steps, requests, drafts, and whether it has logprobs.


def output_key(bucket: Bucket, variant: SamplerVariant) -> OutputKey:
    return bucket.steps, bucket.requests, bucket.drafts, variant.logprobs


class Buffers:
    def __init__(
        self,
        config: ModelConfig,
        dtype: jnp.dtype,
        cache_dtype: jnp.dtype,
        limits: Limits,
        drafter: Drafter | None,
        returns_routing: bool,
        mask_width: int,
    ) -> None:
        """Allocate the buffers. `mask_width` is the rank of the bank's adapter on the head, or 0 if it has none."""
        self._config = config
        self._limits = limits
        self._device = jax.local_devices()[0]
        slots, tokens = limits.slots, limits.step_tokens

        self.cache = KVCache.shared(config, cache_dtype, limits.pages, limits.page_size, self._device)
        self.state = SamplerState(
            slots=SlotState(self._zeros(slots), self._zeros(slots, 1 + limits.drafts), self._zeros(slots)),
            drafter_memory=drafter.allocate(limits.pages, limits.page_size, slots, self._device) if drafter else None,
            token_options=None,
        )
        self.hidden = Hidden(
            tokens=self._zeros(tokens),
            following=self._zeros(tokens),
            states=self._zeros(tokens, config.hidden_size, dtype=dtype),
            expert_ids=self._zeros(tokens, config.num_layers, config.top_k) if returns_routing else None,
            features=self._zeros(tokens, config.hidden_size, dtype=dtype) if drafter and drafter.taps() else None,
            adapter_mask=self._zeros(tokens, mask_width, dtype=np.bool_) if mask_width else None,
        )

        self.inputs = Inputs(*(self._zeros(*shape) for shape in inputs.shapes(limits)))
        self._writer = InputWriter(limits, returns_routing)
        entries = sum(table.size for table in self.inputs)
        self._uploaders = {
            size: Uploader((2, size), self._device) for size in {min(each, entries) for each in _UPLOAD_SIZES}
        }
        for size in self._uploaders:  # So that these compile now.
            self._apply(np.full((2, size), -1, np.int32))

        # The full tier's are allocated when it is first used.
        self._token_options_uploader: Uploader | None = None
        self._allowed: dict[int, WritableArray] = {}  # By the number of draws.
        self._restricted: set[int] = set()  # Those of them that do not allow every token.

        # What goes to the host. The next launch overwrites `hidden` and a loop's output before the host has read these.
        self.outputs: dict[OutputKey, Sampled] = {}
        self.loop_outputs: dict[OutputKey, Sampled] = {}
        self.prompt_expert_ids = self._zeros(tokens, config.num_layers, config.top_k) if returns_routing else None
        self.prompt_logprobs = {top: self._empty_logprobs((tokens,), top) for top in (0, MAX_LOGPROBS)}
        self.scored_tokens = self._zeros()

    def upload(self, plan: Plan) -> None:
        changes = self._writer.changes(plan)
        most = max(self._uploaders)
        for first in range(0, changes.shape[1], most):
            self._apply(changes[:, first : first + most])

    def _apply(self, changes: np.ndarray) -> None:
        size = min(each for each in self._uploaders if each >= changes.shape[1])
        padded = np.full((2, size), -1, np.int32)
        padded[:, : changes.shape[1]] = changes
        self.inputs = self._uploaders[size].upload(inputs.apply_changes, padded, self.inputs)

    def upload_token_options(self, request: Request) -> None:
        assert request.slot is not None
        self._set_token_options(np.append(token_options.pack(request, self._config.vocab_size), np.int32(request.slot)))

    def _set_token_options(self, row_and_slot: np.ndarray) -> None:
        assert self._token_options_uploader is not None and self.state.token_options is not None
        table = self._token_options_uploader.upload(_set_row, row_and_slot, self.state.token_options)
        self.state = self.state._replace(token_options=table)

    def allowed(self, draws: int, token_sets: np.ndarray | None) -> jax.Array:
        """Return the tokens that each draw may give: those of `token_sets`, or all. No sampler may still be running."""
        allowed = self._allowed[draws]
        if token_sets is not None:
            self._restricted.add(draws)
            allowed.write(token_sets)
        elif draws in self._restricted:
            self._restricted.remove(draws)
            allowed.write(np.full(allowed.array.shape, edits.ALL_TOKENS, np.int32))
        return allowed.array

    def state_for(self, tier: SamplerTier) -> SamplerState:
        """Return the sampler's state, without the token options unless the tier reads them."""
        return self.state if tier == SamplerTier.FULL else self.state._replace(token_options=None)

    def set_state(self, state: SamplerState) -> None:
        self.state = state._replace(token_options=self.state.token_options) if state.token_options is None else state

    def prepare(self, bucket: Bucket, variant: SamplerVariant) -> None:
        """Allocate what a step of this kind needs, unless an earlier one has."""
        if variant.tier == SamplerTier.FULL:
            self._prepare_full_tier(bucket.draws)

        key = output_key(bucket, variant)
        if key not in self.outputs:
            self.outputs[key] = self._empty_output(bucket, variant.logprobs)
            if bucket.steps > 1:
                self.loop_outputs[key] = self._empty_output(bucket, variant.logprobs)

    def _prepare_full_tier(self, draws: int) -> None:
        vocab = self._config.vocab_size
        if self._token_options_uploader is None:
            size = token_options.row_size(vocab)
            self._token_options_uploader = Uploader((size + 1,), self._device)
            table = jnp.zeros((self._limits.slots, size), jnp.int32, device=self._device)
            self.state = self.state._replace(token_options=table)
            self._set_token_options(np.zeros(size + 1, np.int32))  # So that it compiles now.
        if draws not in self._allowed:
            everything = np.full((draws, edits.set_words(vocab)), edits.ALL_TOKENS, np.int32)
            self._allowed[draws] = WritableArray(everything, self._device)

    def _empty_output(self, bucket: Bucket, has_logprobs: bool) -> Sampled:
        config = self._config
        shape = (bucket.steps, bucket.requests, 1 + bucket.drafts)
        return Sampled(
            summary=self._zeros(*shape[:2], SUMMARY_FIELDS + shape[2]),
            logprobs=self._empty_logprobs(shape, MAX_LOGPROBS) if has_logprobs else None,
            expert_ids=None if self.hidden.expert_ids is None else self._zeros(*shape, config.num_layers, config.top_k),
        )

    def _empty_logprobs(self, shape: tuple[int, ...], top: int) -> TokenLogprobs:
        top = min(top, self._config.vocab_size)
        return TokenLogprobs(
            logprob=self._zeros(*shape, dtype=np.float32),
            rank=self._zeros(*shape),
            top_ids=self._zeros(*shape, top),
            top_logprobs=self._zeros(*shape, top, dtype=np.float32),
        )

    def _zeros(self, *shape: int, dtype: DTypeLike = np.int32) -> jax.Array:
        return jax.device_put(np.zeros(shape, dtype), self._device, may_alias=False)


def _set_row(row_and_index: jax.Array, table: jax.Array) -> jax.Array:
    return table.at[row_and_index[-1]].set(row_and_index[:-1])
