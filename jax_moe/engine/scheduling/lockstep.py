"""How the ranks of an expert group agree on each launch. It takes one round of messages, while the device is busy.

Each rank plans its step, and tells the others its `Load`. All then know the number of tokens to which they pad this
step, and the `Budget` with which they plan the next. Sampling and drafting are each rank's own affair.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.distributed.ranks import Ranks
from jax_moe.engine.limits import Bucket, Limits
from jax_moe.engine.messages import Balance
from jax_moe.engine.scheduling.scheduler import Budget, Plan, Scheduler

_LEAST_TOKENS = 512  # Up to about here, a step's time goes into reading the weights, so padding costs little.


class Load(NamedTuple):
    is_busy: int
    tokens: int  # Of the step that the rank has planned.
    # After it:
    decodes: int
    decode_steps: int  # That its next launch can take. Zero if it has no request.
    backlog: int  # The prompt tokens that it could run next.

    @classmethod
    def of(cls, scheduler: Scheduler, plan: Plan, is_busy: bool) -> "Load":
        decodes = sum(request.decoding for request in scheduler.running)
        return cls(is_busy, plan.tokens, decodes, scheduler.decode_steps_available(), scheduler.backlog())


class Agreement(NamedTuple):
    is_idle: bool
    bucket: Bucket | None  # None if no rank has anything to launch.


def next_budget(loads: Sequence[Load], limits: Limits) -> Budget:
    """Return the next step's budget. While any rank decodes, each gets only the mean rank's share of prompt tokens.

    A prompt on one rank pads every other's step. So a lone one is spread over several, which later prompts can share.
    """
    steps = min((load.decode_steps for load in loads if load.decode_steps), default=1)
    decodes = max(load.decodes for load in loads)
    if not decodes:
        return Budget(steps, limits.step_tokens)

    mean = sum(min(load.backlog, limits.prompt_tokens) for load in loads) // len(loads)
    return Budget(steps, limits.padded_tokens(max(decodes + mean, 2 * decodes, _LEAST_TOKENS)))


class Lockstep:
    def __init__(self, group: Ranks, limits: Limits) -> None:
        self.budget = Budget(1, limits.step_tokens) if group.size > 1 else None  # A rank on its own keeps none.
        self.balance = Balance()
        self._group = group
        self._limits = limits

    def agree(self, scheduler: Scheduler, plan: Plan, is_busy: bool) -> Agreement:
        """Return the launch's shape. `plan` must have been made with `budget`."""
        tokens = own_tokens = plan.tokens
        if self.budget:
            loads = [Load(*numbers) for numbers in self._group.all_numbers(*Load.of(scheduler, plan, is_busy))]
            tokens = max(load.tokens for load in loads)
            is_busy = any(load.is_busy for load in loads)
            self.budget = next_budget(loads, self._limits)
        if not tokens:
            return Agreement(not is_busy, None)

        bucket = self._limits.bucket(tokens, len(plan.scheduled), plan.has_drafts, plan.steps)
        used, padding = own_tokens * plan.steps, (bucket.tokens - own_tokens) * plan.steps
        self.balance = Balance(self.balance.tokens + used, self.balance.padding + padding)
        return Agreement(not is_busy, bucket)
