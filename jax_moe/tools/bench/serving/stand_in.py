"""Ranks without a device. Their scheduling is the engine's own, and their tokens are random."""

import random
import time

from jax_moe.engine.engine import Engine
from jax_moe.engine.limits import TOKEN_LADDER, Limits
from jax_moe.engine.messages import Update
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.scheduling.scheduler import Plan, Scheduler
from jax_moe.model import Model
from jax_moe.validation import ceil_div

VOCABULARY = range(1, 200_000)
_PAGE_SIZE = 128
_PROMPT_TOKENS = 4096


def gpu_limits(slots: int, context: int) -> Limits:
    """Return the limits of a server on a GPU that has room for every request."""
    pages = slots * ceil_div(context, _PAGE_SIZE)
    return Limits(
        slots=slots,
        pages=pages,
        page_size=_PAGE_SIZE,
        prompt_tokens=_PROMPT_TOKENS,
        context=context,
        caches_prefixes=True,
        token_ladder=TOKEN_LADDER,
    )


def results_of(plan: Plan, scheduler: Scheduler, generator: random.Random) -> list[Update]:
    updates = []
    for request, _, _, count, _ in plan.scheduled:
        if count and not request.finish_reason:
            token_ids = scheduler.accept(request, generator.choices(VOCABULARY, k=count), count)
            updates.append(Update(request.id, token_ids, request.finish_reason))
    return updates


class StandInEngine(Engine):
    """An engine whose device takes `step_seconds` for any step. As in a real one, the host is one step ahead."""

    def __init__(self, model: Model, limits: Limits, step_seconds: float) -> None:
        super().__init__(model, EngineOptions(), seed=0, limits=limits)
        self.step_seconds = step_seconds
        self._generator = random.Random(self.ranks.rank)
        self._launched: Plan | None = None
        self._done_at = 0.0

    def wake_up(self) -> None:
        """Do nothing, since there is no cache to allocate."""

    def step(self) -> list[Update]:
        plan = self.scheduler.schedule(self.lockstep.budget)
        self.idle, bucket = self.lockstep.agree(self.scheduler, plan, bool(self._requests or self._launched))

        earlier = self._launched or Plan()
        earlier_done_at = self._done_at
        self._launched = plan if bucket else None
        if bucket:
            self._done_at = max(self._done_at, time.monotonic()) + bucket.steps * self.step_seconds
        time.sleep(max(0, earlier_done_at - time.monotonic()))

        updates = results_of(earlier, self.scheduler, self._generator)
        for update in updates:
            if update.is_last:
                del self._requests[update.request_id]
        return updates
