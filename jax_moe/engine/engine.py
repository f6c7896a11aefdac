"""The engine's loop. The host stays one step ahead of the device, so that the device never waits for it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jax_moe.distributed.ranks import group_of, ranks_of
from jax_moe.engine.constraints import Constraints
from jax_moe.engine.device import head_screen
from jax_moe.engine.device.adapter_bank import AdapterBank
from jax_moe.engine.device.readback import SampledStep, collect
from jax_moe.engine.device.runner import LaunchedStep, Runner
from jax_moe.engine.fp8_experts import with_activation_dtype
from jax_moe.engine.intake import EngineInfo, Intake
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.messages import NewRequest, ServedAdapter, Status, Update
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.scheduling.lockstep import Lockstep
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.results import Failure, process_results
from jax_moe.engine.scheduling.routing_log import RoutingLog
from jax_moe.engine.scheduling.scheduler import Plan, Scheduler
from jax_moe.engine.sizing import choose_limits
from jax_moe.engine.speculation.costs import step_costs
from jax_moe.engine.speculation.drafters import drafter_for
from jax_moe.engine.speculation.policy import DraftPolicy
from jax_moe.engine.workload import ANY_WORKLOAD, Workload
from jax_moe.model import Model, lora
from jax_moe.sampling_params import SamplerVariant, SamplingParams
from jax_moe.text.grammar.matcher import Grammars


class _InFlight(NamedTuple):
    plan: Plan
    results: SampledStep
    grammar_failures: Mapping[Request, Failure]


class Engine:
    """Turns requests into tokens. Only one thread may use it at a time. A group's ranks step together, busy or not."""

    def __init__(self, model: Model, options: EngineOptions, seed: int | None, limits: Limits | None = None) -> None:
        self.config = model.config
        self.tokenizer = model.tokenizer
        self._options = options
        self.ranks = ranks_of(model.mesh)
        self.group = group_of(model.mesh)
        self.ranks.check_same("other limits", dataclasses.asdict(options))

        with jax.set_mesh(None):  # As in a step, or the bank's programs would compile again there.
            self._bank = AdapterBank(model, options, self.group.size) if options.enable_lora else None
        weights = self._own_weights(model)
        speculation = options.speculative_config
        with self.ranks.synchronized(), jax.set_mesh(None):
            drafter = drafter_for(speculation, weights) if speculation else None
            limits = limits or choose_limits(weights, options, drafter, self._screen_bytes(weights))
        # Free memory differs between ranks, but any of them must be able to take any request.
        self.limits = dataclasses.replace(limits, context=min(self.ranks.all_gather(limits.context)))
        own_seed = None if seed is None else f"{seed}/{self.ranks.rank}"
        self.info = EngineInfo(self.config, self.tokenizer, self.limits, self.group.size, own_seed)

        self.runner = Runner(weights, drafter, self.limits, options, self._bank)
        self.draft_policy = None
        if speculation and drafter:
            costs = step_costs(weights, drafter, self.limits.drafts, self.group.size)
            self.draft_policy = DraftPolicy(speculation, costs)
        self.scheduler = Scheduler(self.limits, self.draft_policy)
        self.lockstep = Lockstep(self.group, self.limits)
        self.constraints = Constraints(Grammars(self.tokenizer, self.config.vocab_size))
        self.idle = True  # Whether the last step found no work in the group, and no request has come since.
        self._requests: dict[int, Request] = {}
        self._routing_log = RoutingLog(self.config, self.limits) if options.enable_return_routed_experts else None
        self._pending: _InFlight | None = None
        self._intake = Intake(self.info)
        self._asleep = False
        self.wake_up()

    def _own_weights(self, model: Model) -> Model:
        if self._bank and lora.adapters_of(model):
            raise ValueError("enable_lora needs a base model, but this one has adapters of its own")
        return with_activation_dtype(lora.for_sampling(model), self._options)

    def _screen_bytes(self, model: Model) -> int:
        is_head_adapted = self._bank and lora.HEAD in self._bank.weights.matrices
        return 0 if is_head_adapted else head_screen.size_in_bytes(model.adapted_head)

    def read_adapter(self, location: str | os.PathLike[str]) -> ServedAdapter:
        if self._bank is None:
            raise ValueError("a lora_request needs enable_lora=True")
        return self._bank.read(location)

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        if self._asleep:
            raise ValueError("the LLM is asleep: call wake_up() first")
        self._intake.check(prompt, params)

    def add(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        choice: int = 0,
        adapter: ServedAdapter | None = None,
        cache_salt: str | None = None,
        bad_words: Sequence[Sequence[int]] = (),
    ) -> int:
        """Queue one completion of a prompt that has passed `check`, and return the id that its updates will have."""
        new = self._intake.new_request(prompt, params, choice, adapter, cache_salt, bad_words)
        self.submit(new)
        self.idle = False
        return new.request_id

    def submit(self, new: NewRequest) -> None:
        request = Request(new, self.limits.context, self.tokenizer.stop_ids)
        self._requests[request.id] = request
        if new.params.structured_outputs:
            self.constraints.add(request, new.params.structured_outputs)
        else:
            self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Drop a request, which then gets no more updates. This does nothing if the request has finished."""
        request = self._requests.pop(request_id, None)
        if request and not self.constraints.compiling.pop(request, None):
            self.scheduler.finish(request, "abort")

    def step(self) -> list[Update]:
        """Launch one step, and return the results of the one before.

        If the step fails, every request is dropped and the error is raised. With several ranks, the job ends.
        """
        try:
            with jax.set_mesh(None):  # The caller's mesh would make the engine's arrays global.
                updates = self._admit_compiled()
                launched = self._schedule_and_forward()
                # While the device runs the forward pass, the host learns every token that comes before this step's.
                updates += self._process_pending()
                self._pending = self._sample(launched) if launched else None
            for update in updates:
                if update.is_last:
                    del self._requests[update.request_id]
            return updates
        except BaseException as error:
            self.ranks.abort(error)
            self._drop_everything()
            self.idle = True
            raise

    def _admit_compiled(self) -> list[Update]:
        """Hand the scheduler the requests whose grammars have compiled, and return the errors of those that failed."""
        if not self.constraints.compiling:
            return []
        # Other ranks may have work, which they cannot do without this one.
        is_idle = self.group.size == 1 and len(self.constraints.compiling) == len(self._requests)
        errors = []
        for request, error in self.constraints.take_compiled(is_idle).items():
            if error is None:
                self.scheduler.add(request)
            else:
                errors.append(Update(request.id, [], error=error, is_bad_request=True))
        return errors

    def _schedule_and_forward(self) -> LaunchedStep | None:
        busy = bool(self._requests or self._pending)
        budget = self.lockstep.budget
        plan = self.scheduler.schedule(budget)
        variant = SamplerVariant.covering(list({each.request.variant for each in plan.scheduled}))
        if budget and budget.steps > 1 and not self.runner.precompiled:
            # That program holds this rank's own sampler. While it compiles, the others must wait on the host.
            self.runner.compile(self.limits.multi_step_buckets(self.limits.slots), [variant], False, progress=False)

        self.idle, bucket = self.lockstep.agree(self.scheduler, plan, busy)
        if bucket is None:
            return None
        if not self.runner.has_forward(bucket):
            self._compile([bucket], Workload(0, 0, frozenset()), progress=False)
        return self.runner.forward(plan, bucket, variant)

    def _sample(self, launched: LaunchedStep) -> _InFlight:
        allowed, failures = self.constraints.masks(launched, self.runner.drafts)
        return _InFlight(launched.plan, self.runner.sample(launched, allowed), failures)

    def _process_pending(self) -> list[Update]:
        if self._pending is None:
            return []
        plan, results, failures = self._pending
        return process_results(plan, collect(results), failures, self.scheduler, self._routing_log)

    @property
    def status(self) -> Status:
        policy = self.draft_policy
        return Status(
            running=len(self.scheduler.running),
            waiting=self._waiting,
            used_pages=self.limits.pages - self.scheduler.allocator.pages.free,
            pages=self.limits.pages,
            preemptions=self.scheduler.preemptions,
            drafts=policy.drafts if policy else 0,
            draft_tokens=policy.draft_tokens if policy else 0,
            accepted_tokens=policy.accepted_tokens if policy else 0,
        )

    @property
    def wants_requests(self) -> bool:
        """Return whether the queue has room. A short one fills a step, and keeps memory flat for many prompts."""
        return self._waiting < self.limits.slots

    @property
    def _waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self.constraints.compiling)

    def workload(self, prompts: Sequence[tuple[int, SamplingParams]]) -> Workload:
        """Describe the work that one rank may get from prompts with these lengths and settings."""
        return Workload.of(prompts)

    def compile_for(self, workload: Workload, progress: bool) -> None:
        requests, prompt_tokens = self.group.all_max(workload.requests, workload.prompt_tokens)
        workload = workload._replace(requests=requests, prompt_tokens=prompt_tokens)
        self._compile(workload.buckets(self.limits), workload, progress)

    def warm_up(self, progress: bool, workload: Workload = ANY_WORKLOAD) -> None:
        """Compile for the workload, and capture each CUDA graph too, by running it on padding."""
        buckets = workload.buckets(self.limits)
        self._compile(buckets, workload, progress)

        with jax.set_mesh(None):
            self.runner.warm_up(buckets, sorted(workload.variants), workload.prompt_logprobs)
        if workload == ANY_WORKLOAD:
            self.runner.precompiled = workload.variants

    def _compile(self, buckets: list[Bucket], workload: Workload, progress: bool) -> None:
        # Together, since a rank that launched while another compiled could run into DeepEP's timeout.
        with self.group.synchronized(), jax.set_mesh(None):
            shows_progress = progress and self.ranks.rank == 0
            self.runner.compile(buckets, workload.variants, workload.prompt_logprobs, shows_progress)

    def update_weights(self, model: Model) -> None:
        with jax.set_mesh(None):
            self.runner.set_weights(self._own_weights(model))
        self._drop_requests()  # And with them the prefixes that the old weights cached.

    def sleep(self) -> None:
        self._drop_everything()
        self._asleep = True

    def wake_up(self) -> None:
        self._asleep = False
        with jax.set_mesh(None):
            self.runner.allocate()

    def _drop_requests(self) -> None:
        self.scheduler = Scheduler(self.limits, self.draft_policy)
        self.constraints.compiling.clear()
        self._requests.clear()
        self._pending = None

    def _drop_everything(self) -> None:
        """Drop the requests and the device's buffers. A step that fails has already lost the donated ones."""
        self._drop_requests()
        self.runner.release()
