"""The engine that all sampling clients share. It has the device's free memory whenever no training needs that."""

import dataclasses
import gc
import logging
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from jax_moe.engine.engine import Engine
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.workload import ANY_WORKLOAD
from jax_moe.frontend.completion import Completion
from jax_moe.model import Model
from jax_moe.sampling_params import SamplerTier, SamplerVariant, SamplingParams
from jax_moe.text.reply import Reply
from jax_moe.tinker.sizes import NO_ADAPTER, AdapterShape
from jax_moe.tinker.weights import SamplerWeights

logger = logging.getLogger(__name__)

# What rollouts need is compiled ahead, in parallel. Other programs compile when a request needs them.
_ROLLOUTS = ANY_WORKLOAD._replace(
    variants=frozenset([SamplerVariant(SamplerTier.PLAIN, logprobs=True)]), prompt_logprobs=False
)


class _Job(NamedTuple):
    completions: dict[int, Completion]  # By the engine's request id.
    result: Future[list[Completion]]


class Sampler:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._model = model
        self._options = options
        self._engine: Engine | None = None
        self._is_compiled = False
        self._bank_shape = NO_ADAPTER
        self._jobs: dict[int, _Job] = {}  # Of each unfinished request.

    @property
    def is_busy(self) -> bool:
        return self._engine is not None and not self._engine.idle

    def check_shape(self, shape: AdapterShape) -> None:
        """Refuse an adapter that could not be sampled from. Any thread may call this."""
        if self._options.has_fp8_activations and "experts" in shape.targets:
            raise ValueError(
                "this server runs with --moe-activation-dtype fp8, which cannot go with adapters on the experts: "
                "train with train_mlp=False, or start the server without that flag"
            )

    def start(
        self, weights: SamplerWeights, prompt: list[int], params: SamplingParams, result: Future[list[Completion]]
    ) -> None:
        """Queue the completions of one prompt. Cancelling `result` ends them."""
        if AdapterShape.covering([self._bank_shape, weights.shape]) != self._bank_shape:
            self.reset([self._bank_shape, weights.shape])
        engine = self._awake_engine()
        engine.check(prompt, params)
        if not self._is_compiled:
            logger.info("Compiling every shape of step for sampling, which can take minutes")
            engine.compile_for(_ROLLOUTS, progress=True)
            self._is_compiled = True
        adapter = weights.adapter(engine)

        job = _Job({}, result)
        for choice in range(params.n):
            request_id = engine.add(prompt, params, choice, adapter)
            job.completions[request_id] = Completion(choice, prompt, params, Reply(engine.tokenizer, params))
            self._jobs[request_id] = job

    def step(self) -> None:
        assert self._engine
        try:
            updates = self._engine.step()
        except Exception as error:  # The engine has dropped every request.
            while self._jobs:
                self._end(next(iter(self._jobs.values())), error)
            return

        for update in updates:
            if (job := self._jobs.get(update.request_id)) is None:
                continue
            completion = job.completions[update.request_id]
            completion.add(update)
            if completion.error or job.result.cancelled():
                self._end(job, RuntimeError(completion.error))
            elif completion.finish_reason:
                self._drop(update.request_id)
                if all(each.finish_reason for each in job.completions.values()):
                    self._end(job, None)

    def free_cache(self) -> None:
        """Let the running requests finish, and give back the KV cache's memory."""
        while self.is_busy:
            self.step()
        if self._engine:
            self._engine.sleep()

    def reset(self, shapes: Iterable[AdapterShape]) -> None:
        """Give back all memory. The next engine serves adapters of these shapes, in the memory that is free by then."""
        self.free_cache()
        self._bank_shape = AdapterShape.covering(shapes)
        if self._engine:
            self._engine = None
            gc.collect()

    def _awake_engine(self) -> Engine:
        if self._engine is None:
            options = self._options
            if (bank := self._bank_shape) != NO_ADAPTER:
                options = dataclasses.replace(
                    options,
                    enable_lora=True,
                    max_loras=bank.lora_slots,
                    max_lora_rank=bank.rank,
                    lora_targets=bank.targets,
                )
            self._engine = Engine(self._model, options, seed=None)
            self._is_compiled = False
        self._engine.wake_up()
        return self._engine

    def _drop(self, request_id: int) -> None:
        assert self._engine
        self._engine.abort(request_id)  # The engine does not see a stop string.
        self._jobs.pop(request_id, None)

    def _end(self, job: _Job, error: Exception | None) -> None:
        for request_id in job.completions:
            self._drop(request_id)
        with suppress(InvalidStateError):  # It was cancelled.
            if error:
                job.result.set_exception(error)
            else:
                job.result.set_result(list(job.completions.values()))
