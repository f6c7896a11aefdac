"""The masks of requests under a grammar or under `BadWords`. A request waits here until its grammar has compiled."""

from collections.abc import Callable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_moe.engine.device.runner import LaunchedStep
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.results import Failure
from jax_moe.ops.sampling.edits import ALL_TOKENS, set_words, token_set
from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.grammar.matcher import Grammars, Matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher

_IDLE_SECONDS = 0.002  # That an engine with nothing to run waits for a grammar, before it looks for other requests.


class _Draw(NamedTuple):
    """A token to be drawn, after those that the request has and after these drafts."""

    request: Request
    drafts: list[int]


class Masks(NamedTuple):
    allowed: np.ndarray | None  # For `Runner.sample`.
    failures: dict[Request, Failure]  # Of the grammars that can go no further.


class Constraints:
    def __init__(self, grammars: Grammars) -> None:
        self.grammars = grammars
        self.compiling: dict[Request, futures.Future[LLMatcher]] = {}

    def add(self, request: Request, structured: StructuredOutputsParams) -> None:
        self.compiling[request] = self.grammars.compile(structured)

    def take_compiled(self, is_idle: bool) -> dict[Request, str | None]:
        """Return the requests that need wait no longer, each with its grammar's error. The others have a `matcher`."""
        if is_idle:
            futures.wait(self.compiling.values(), _IDLE_SECONDS, futures.FIRST_COMPLETED)

        errors = {request: future.exception() for request, future in self.compiling.items() if future.done()}
        for request, error in errors.items():
            compiled = self.compiling.pop(request)
            request.matcher = None if error else self.grammars.matcher(compiled.result())
        return {request: str(error) if error else None for request, error in errors.items()}

    def masks(self, step: LaunchedStep, read_drafts: Callable[[], list[list[int]]]) -> Masks:
        """Return the tokens that each draw allows. The host must know every token that comes before the step's."""
        draws = _masked_draws(step, read_drafts)
        if not draws:
            return Masks(None, {})

        vocab = self.grammars.vocab_size
        shape = (step.bucket.draws, set_words(vocab))
        matchers = self._matchers(draws)
        masks = self.grammars.masks(matchers, shape[0]) if matchers else np.full(shape, ALL_TOKENS, np.int32)

        failures: dict[Request, Failure] = {}
        for index, (request, drafts) in draws.items():
            if request.bad_words:
                masks[index] &= ~token_set(request.bad_words.after(request.tokens, drafts), vocab)
            if (matcher := matchers.get(index)) and (error := matcher.error):
                error = f"the schema or grammar failed after {len(request.tokens.reply) + len(drafts)} tokens: {error}"
                failures.setdefault(request, Failure(len(drafts), error, is_bad_request=True))
        return Masks(masks, failures)

    def _matchers(self, draws: Mapping[int, _Draw]) -> dict[int, Matcher]:
        """Return the matchers of the draws that are still inside a grammar. A draw after a forbidden draft has none."""
        matchers: dict[int, Matcher] = {}
        for index, (request, drafts) in draws.items():
            if request.matcher and not drafts:
                matcher = request.matcher
                matcher.advance(request.tokens.reply[matcher.length :])
            elif drafts and (before := matchers.get(index - 1)) and (after := before.after_draft(drafts[-1])):
                matcher = after
            else:
                continue

            if not matcher.has_ended:
                matchers[index] = matcher
        return matchers


def _masked_draws(step: LaunchedStep, read_drafts: Callable[[], list[list[int]]]) -> dict[int, _Draw]:
    """Return the draws that need a mask, by their index among the step's."""
    # A request without a slot has finished or been rewound, so this step's tokens are dropped.
    rows = {
        row: each.request
        for row, each in enumerate(step.plan.scheduled)
        if each.max_tokens and each.request.is_masked and each.request.slot is not None
    }
    drafts_by_slot = read_drafts() if rows and step.bucket.drafts else None

    draws: dict[int, _Draw] = {}
    for row, request in rows.items():
        drafts = drafts_by_slot[request.slot] if drafts_by_slot and request.slot is not None else []
        first = row * (1 + step.bucket.drafts)
        draws |= {first + count: _Draw(request, drafts[:count]) for count in range(1 + len(drafts))}
    return draws
