"""How many drafts a step verifies. Plain host code, which reads no clock, so that a run can be repeated.

Drafts activate more experts, so a step that verifies them can cost two plain ones.
The policy keeps an account of what drafts have gained and lost, in plain steps, and asks for them while in credit.
Each step without drafts pays a little in, so that they are tried again and yet can never cost more than that.
"""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.speculation.config import SpeculativeConfig

logger = logging.getLogger(__name__)

_FIRST_CREDIT = 4.0
_MOST_CREDIT = 16.0
_CREDIT_PER_STEP = 0.01
_DECAY = 0.95  # Of a request's record, with each step that verifies drafts of it.
_PRIOR_ACCEPTED = 2.0  # With these added to its record, a new request gets long drafts.
_PRIOR_REJECTED = 0.5
_TOKEN_BYTES = array("i").itemsize
_DRAFTS_TO_JUDGE_A_HEAD = 16
_POOR_ACCEPTANCE = 0.1  # Accepted tokens for each run of drafts.


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    """An estimate of a decode step's time, as the bytes that the device could read in it."""

    fixed: float
    experts: float  # All of this rank's.
    inactive: float  # The share of them that one token on each rank leaves unused.
    per_token: float
    per_key: float  # For each token, and each position before it.
    drafting: float  # What a step with drafts adds, however few of them it verifies.

    def of(self, tokens: int, context: float) -> float:
        active = self.experts * (1 - self.inactive**tokens)
        return self.fixed + active + tokens * (self.per_token + context * self.per_key)


class Outcome(NamedTuple):
    """What became of one request's drafts in one step."""

    request: Request
    drafted: int
    accepted: int


class DraftPolicy:
    def __init__(self, config: SpeculativeConfig, costs: StepCosts) -> None:
        self._config = config
        self._costs = costs
        self._credit = _FIRST_CREDIT
        self._watches_head = config.model is not None

        self.drafts = 0  # Runs of them: one for each request and step.
        self.draft_tokens = 0
        self.accepted_tokens = 0

        logger.info("Speculative decoding is on: %s", config.describe())

    @property
    def wants_drafts(self) -> bool:
        return self._credit > 0

    def expects_drafts(self, requests: Sequence[Request]) -> bool:
        """Return whether a step is likely to find drafts. The host is a launch behind, but n-grams match in runs."""
        config = self._config
        if config.method != "ngram":
            return True
        shortest, _ = config.lookup
        return any(_ends_in_a_repeat(request, shortest) for request in requests)

    def lengths(self, requests: Sequence[Request]) -> list[int]:
        """Return how many drafts are worth verifying for each request. Each gets one at least, to learn from."""
        context = _mean_context(requests)
        widths = range(1, self._config.num_speculative_tokens + 2)
        costs = [self._costs.of(width * len(requests), context) for width in widths]

        def length(request: Request) -> int:
            accepted = request.drafts.accepted + _PRIOR_ACCEPTED
            rate = accepted / (accepted + request.drafts.rejected + _PRIOR_REJECTED)
            for drafts in range(2, len(costs)):
                if rate**drafts < (costs[drafts] - costs[drafts - 1]) / costs[0]:
                    return drafts - 1
            return len(costs) - 1

        return [length(request) for request in requests]

    def note_plain_steps(self, steps: int) -> None:
        self._pay_in(steps * _CREDIT_PER_STEP)

    def note_drafts(self, outcomes: Sequence[Outcome]) -> None:
        """Enter one step's gain or loss in the account, and in each request's record."""
        rows = len(outcomes)
        drafted = sum(outcome.drafted for outcome in outcomes)
        accepted = sum(outcome.accepted for outcome in outcomes)

        context = _mean_context([outcome.request for outcome in outcomes])
        cost = (self._costs.of(rows + drafted, context) + self._costs.drafting) / self._costs.of(rows, context)
        self._pay_in(1 + accepted / rows - cost)

        for outcome in outcomes:
            if outcome.drafted:
                self._record(outcome)
        self._warn_of_a_poor_head()

    def _pay_in(self, steps: float) -> None:
        self._credit = min(self._credit + steps, _MOST_CREDIT)

    def _record(self, outcome: Outcome) -> None:
        request, drafted, accepted = outcome
        request.drafts.accepted = _DECAY * request.drafts.accepted + accepted
        request.drafts.rejected = _DECAY * request.drafts.rejected + (accepted < drafted)

        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted

    def _warn_of_a_poor_head(self) -> None:
        is_poor = self.drafts >= _DRAFTS_TO_JUDGE_A_HEAD and self.accepted_tokens < _POOR_ACCEPTANCE * self.drafts
        if self._watches_head and is_poor:
            self._watches_head = False
            logger.warning(
                "The draft head %s is hardly ever accepted: %d tokens in %d tries. Check that it was trained for this "
                "model, and that its eagle_aux_hidden_state_layer_ids are right",
                self._config.model,
                self.accepted_tokens,
                self.drafts,
            )


def _ends_in_a_repeat(request: Request, length: int) -> bool:
    """Return whether the last tokens occurred before. Searching bytes is fast, and a false match costs only a step."""
    text = request.drafts.token_bytes
    text += array("i", request.tokens.between(len(text) // _TOKEN_BYTES, len(request.tokens)))
    return text.rfind(text[max(len(text) - length * _TOKEN_BYTES, 0) :], 0, -_TOKEN_BYTES) >= 0


def _mean_context(requests: Sequence[Request]) -> float:
    return sum(len(request.tokens) for request in requests) / len(requests)
