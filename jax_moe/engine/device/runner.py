"""Launches steps on the device without waiting for them: `forward`, then `sample`, and later `collect`."""

from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from bridge.interop import release_torch_cache
from jax_moe.engine.device import head_screen, programs, token_options
from jax_moe.engine.device.adapter_bank import AdapterBank
from jax_moe.engine.device.buffers import Buffers, output_key
from jax_moe.engine.device.forward import Memory
from jax_moe.engine.device.programs import Call, LoopState
from jax_moe.engine.device.readback import SampledStep, collect
from jax_moe.engine.device.sample import Sampler
from jax_moe.engine.device.weights import Flat, HeadWeights, Weights, check_replacement, share_programs
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.scheduling.scheduler import Plan
from jax_moe.engine.sizing import cache_dtype
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.model import Model, lora
from jax_moe.ops.sampling.logprobs import TokenLogprobs
from jax_moe.sampling_params import MAX_LOGPROBS, LogprobsMode, SamplerTier, SamplerVariant

if TYPE_CHECKING:
    from jax_moe.ops.screen import Screen


class LaunchedStep(NamedTuple):
    """A step whose forward pass the device has been given."""

    plan: Plan
    bucket: Bucket
    variant: SamplerVariant


class Runner:
    """Runs the steps of one rank's part of the model, on one device."""

    def __init__(
        self, model: Model, drafter: Drafter | None, limits: Limits, options: EngineOptions, bank: AdapterBank | None
    ) -> None:
        self._bank = bank
        self._limits = limits
        self._options = options
        self._model = Flat.of(model)
        self._head = Flat.of(model.adapted_head)
        self._drafter = Flat.of(drafter)
        self._allocated: Buffers | None = None
        self._screen: Screen | None = None  # It lives as long as the buffers.

        self._compiled: set[Hashable] = set()  # A name for each program.
        # A step takes one of these that does more, rather than compile.
        self.precompiled: Collection[SamplerVariant] = ()

    @property
    def buffers(self) -> Buffers:
        return self._allocated or self.allocate()

    def allocate(self) -> Buffers:
        if self._allocated is None:
            model, returns_routing = self._model.module(), self._options.enable_return_routed_experts
            wide = self._head_weights().bank
            mask_width = 0 if wide is None else wide[0].shape[-1]
            drafter = self._drafter.module()
            dtypes = model.dtype, cache_dtype(model, self._options)
            self._allocated = Buffers(model.config, *dtypes, self._limits, drafter, returns_routing, mask_width)
            self._screen_head()
        return self._allocated

    def release(self) -> None:
        self._allocated = self._screen = None

    def _screen_head(self) -> None:
        if self._limits.screens_head and self._allocated:
            self._screen = head_screen.screen_of(self._head.module(), self._screen)

    def set_weights(self, model: Model) -> None:
        """Replace the weights. They are operands, so nothing compiles unless the layers are wrapped in another way."""
        before = self._model.module()
        check_replacement(model, before)
        if share_programs(model, before):
            self._model = Flat(jax.tree.leaves(model), self._model.tree)
        else:
            self._model = Flat.of(model)
            self._compiled.clear()
        self._head = Flat.of(model.adapted_head)
        self._screen_head()

    def has_forward(self, bucket: Bucket) -> bool:
        """Return whether the program that communicates is compiled. All ranks of a group answer alike."""
        return bucket.steps > 1 or ("forward", bucket.tokens) in self._compiled

    def compile(
        self, buckets: Sequence[Bucket], variants: Collection[SamplerVariant], prompt_logprobs: bool, progress: bool
    ) -> None:
        slow: dict[Hashable, Call] = {}
        quick: dict[Hashable, Call] = {}
        for bucket in sorted(buckets, reverse=True):
            if bucket.steps == 1:
                slow["forward", bucket.tokens] = self._forward_call(bucket)
            if bucket.drafts and bucket.steps == 1:
                quick["draft", bucket.requests] = self._draft_call(bucket)
            for variant in variants:
                self.buffers.prepare(bucket, variant)
                quick["sample", *output_key(bucket, variant), variant] = self._sample_call(bucket, variant)
                if bucket.steps > 1:
                    slow["loop", bucket, variant] = self._multi_step_call(bucket, variant)

        if prompt_logprobs:
            quick |= {("score", top): self._score_call(top) for top in self.buffers.prompt_logprobs}
            quick["clear"] = Call(programs.clear, (self.buffers.scored_tokens,))
        if self._options.enable_return_routed_experts:
            quick["routing"] = self._routing_call()

        calls = {name: call for name, call in (slow | quick).items() if name not in self._compiled}
        if calls:
            programs.compile_all(list(calls.values()), progress)
        self._compiled |= calls.keys()

    def warm_up(self, buckets: Sequence[Bucket], variants: Sequence[SamplerVariant], prompt_logprobs: bool) -> None:
        """Run compiled programs on padding, twice: XLA records a program's graph only in its second launch."""
        for _ in range(2):
            # The largest goes first, so that the others fit in the memory that an exchange has taken from torch.
            for bucket in sorted(buckets, reverse=True):
                self._run_padding(bucket, variants)
            release_torch_cache()
        for top in self.buffers.prompt_logprobs if prompt_logprobs else ():
            self._score_prompts(1, top)

    def _run_padding(self, bucket: Bucket, variants: Sequence[SamplerVariant]) -> None:
        launched = None
        for variant in variants:
            if launched is None or bucket.steps > 1:  # A single step's samplers can all follow one forward pass.
                launched = self.forward(Plan(), bucket, variant)
            collect(self.sample(launched._replace(variant=variant)))

    def forward(self, plan: Plan, bucket: Bucket, variant: SamplerVariant) -> LaunchedStep:
        variant = min((each for each in self.precompiled if each.covers(variant)), default=variant)
        buffers = self.buffers
        buffers.prepare(bucket, variant)
        buffers.upload(plan)
        for request, _, start, max_tokens, _ in plan.scheduled:
            if start is not None and self._bank and request.adapter:
                self._bank.hold(request.lora_slot, request.adapter)
            if start is not None and max_tokens and token_options.are_set(request):
                buffers.upload_token_options(request)

        if bucket.steps == 1:
            if bucket.drafts:
                buffers.set_state(self._draft_call(bucket).launch())
            buffers.hidden, (buffers.cache, drafter_memory) = self._forward_call(bucket).launch()
            buffers.state = buffers.state._replace(drafter_memory=drafter_memory)
        else:
            key = output_key(bucket, variant)
            state, buffers.cache, buffers.loop_outputs[key] = self._multi_step_call(bucket, variant).launch()
            buffers.set_state(state)
        return LaunchedStep(plan, bucket, variant)

    def drafts(self) -> list[list[int]]:
        """Return each slot's drafts in the step that is yet to be sampled. This waits for the drafter alone."""
        slots = self.buffers.state.slots
        tokens, counts = (np.array(array).tolist() for array in (slots.next_tokens, slots.draft_counts))
        return [each[1 : 1 + count] for each, count in zip(tokens, counts, strict=True)]

    def sample(self, step: LaunchedStep, allowed: np.ndarray | None = None) -> SampledStep:
        """Launch the sampler. The step before must have been collected, since this one's output may take its place.

        `allowed` has a set of `ops.sampling.edits` for each draw of the bucket. It needs the full tier, and one step.
        """
        plan, bucket, variant = step
        buffers = self.buffers
        output = self._sample_call(bucket, variant, allowed).launch()
        if bucket.steps == 1:
            state, output = output
            buffers.set_state(state)
        buffers.outputs[output_key(bucket, variant)] = output

        prompts = [each.request for each in plan.scheduled if each.start is not None]
        tops = [request.params.prompt_logprobs for request in prompts if request.params.prompt_logprobs is not None]
        prompt_logprobs = self._score_prompts(plan.tokens, MAX_LOGPROBS if max(tops) else 0) if tops else None
        prompt_expert_ids = None
        if prompts and self._options.enable_return_routed_experts:
            prompt_expert_ids = buffers.prompt_expert_ids = self._routing_call().launch()
        return jax.copy_to_host_async(SampledStep(output, prompt_logprobs, prompt_expert_ids))

    def _score_prompts(self, tokens: int, top: int) -> TokenLogprobs:
        buffers = self.buffers
        buffers.scored_tokens = programs.clear(buffers.scored_tokens)
        for _ in range(0, tokens, self._limits.scored_at_once):
            buffers.scored_tokens, buffers.prompt_logprobs[top] = self._score_call(top).launch()
        return buffers.prompt_logprobs[top]

    def _weights(self) -> Weights:
        return Weights(self._model, self._drafter, self._bank.weights if self._bank else None)

    def _head_weights(self) -> HeadWeights:
        return HeadWeights(self._head, self._bank.weights.matrices.get(lora.HEAD) if self._bank else None, self._screen)

    def _sampler(self, bucket: Bucket, variant: SamplerVariant) -> Sampler:
        return Sampler(bucket.requests, bucket.drafts, variant, LogprobsMode(self._options.logprobs_mode))

    def _forward_call(self, bucket: Bucket) -> Call:
        buffers = self.buffers
        program = programs.forward_program(bucket.tokens, self._options.enforce_eager)
        memory = Memory(buffers.cache, buffers.state.drafter_memory)
        return Call(
            program, (bucket.tokens, self._weights(), buffers.inputs, buffers.state.slots, memory, buffers.hidden)
        )

    def _draft_call(self, bucket: Bucket) -> Call:
        state = self.buffers.state_for(SamplerTier.GREEDY)
        program = programs.draft_program(self._options.enforce_eager)
        return Call(program, (bucket.requests, self._drafter, self.buffers.inputs, state))

    def _sample_call(self, bucket: Bucket, variant: SamplerVariant, token_sets: np.ndarray | None = None) -> Call:
        buffers = self.buffers
        key = output_key(bucket, variant)
        if bucket.steps > 1:  # The loop has sampled already.
            return Call(programs.copy, (buffers.loop_outputs[key], buffers.outputs[key]))

        allowed = buffers.allowed(bucket.draws, token_sets) if variant.tier == SamplerTier.FULL else None
        inputs = (self._head_weights(), self._drafter, buffers.inputs, buffers.hidden, allowed)
        state = (buffers.state_for(variant.tier), buffers.outputs[key])
        return Call(programs.sample_program(bucket.drafts > 0), (self._sampler(bucket, variant), *inputs, *state))

    def _multi_step_call(self, bucket: Bucket, variant: SamplerVariant) -> Call:
        buffers = self.buffers
        state = LoopState(
            buffers.state_for(variant.tier), buffers.cache, buffers.loop_outputs[output_key(bucket, variant)]
        )
        weights = self._weights()._replace(screen=self._screen)
        arguments = (bucket, self._sampler(bucket, variant), weights, buffers.inputs, state)
        return Call(programs.multi_step_program(), arguments)

    def _score_call(self, top: int) -> Call:
        buffers = self.buffers
        inputs = (self._head_weights(), buffers.hidden, buffers.scored_tokens, buffers.prompt_logprobs[top])
        return Call(programs.score_program(), (self._limits.scored_at_once, top, *inputs))

    def _routing_call(self) -> Call:
        return Call(programs.copy, (self.buffers.hidden.expert_ids, self.buffers.prompt_expert_ids))
