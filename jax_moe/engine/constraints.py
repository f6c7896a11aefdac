"""The masks of requests under a grammar or under `Bans`. A request waits here until its grammar has compiled."""

from collections.abc import Mapping
from concurrent import futures
from typing import TYPE_CHECKING

import numpy as np

from jax_moe.engine.request import Request
from jax_moe.engine.runner import LaunchedStep
from jax_moe.ops.edits import ALL_TOKENS, set_words, token_set
from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.matcher import Grammars, Matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher

_IDLE_SECONDS = 0.002  # That an engine with nothing to run waits for a grammar, before it looks for other requests.


class Constraints:
    def __init__(self, grammars: Grammars) -> None:
        self.grammars = grammars
        self.compiling: dict[Request, futures.Future[LLMatcher]] = {}

    def add(self, request: Request, structured: StructuredOutputsParams) -> None:
        self.compiling[request] = self.grammars.compile(structured)

    def take_compiled(self, is_idle: bool) -> list[Request]:
        """The requests that need wait no longer. Each has its `matcher`, or else a `grammar_error`."""
        if is_idle:
            futures.wait(self.compiling.values(), _IDLE_SECONDS, futures.FIRST_COMPLETED)

        ready = [request for request, future in self.compiling.items() if future.done()]
        for request in ready:
            compiled = self.compiling.pop(request)
            if error := compiled.exception():
                request.grammar_error = str(error)
            else:
                request.matcher = self.grammars.matcher(compiled.result())
        return ready

    def masks(self, step: LaunchedStep) -> np.ndarray | None:
        """For `Runner.sample`. The host must know every token that comes before the step's."""
        rows = dict(enumerate(decode.request for decode in step.plan.decodes))
        rows |= {row: chunk.request for row, chunk in enumerate(step.plan.chunks, step.bucket.decodes) if chunk.samples}

        rows = {row: request for row, request in rows.items() if request.is_masked and not request.finish_reason}
        if not rows:
            return None

        vocab = self.grammars.vocab_size
        shape = (step.bucket.decodes + step.bucket.chunks, set_words(vocab))
        matchers = _advanced_matchers(rows)
        masks = self.grammars.masks(matchers, shape[0]) if matchers else np.full(shape, ALL_TOKENS, np.int32)

        for row, request in rows.items():
            if request.bans:
                masks[row] &= ~token_set(request.bans.after(request.tokens), vocab)
            if (matcher := matchers.get(row)) and (error := matcher.error):
                request.grammar_error = f"the schema or grammar failed after {matcher.length} tokens: {error}"
        return masks


def _advanced_matchers(rows: Mapping[int, Request]) -> dict[int, Matcher]:
    """Of the requests that are still inside a grammar, once each has taken its request's latest tokens."""
    matchers = {}
    for row, request in rows.items():
        if request.matcher:
            request.matcher.advance(request.tokens[request.prompt_length + request.matcher.length :])
            if not request.matcher.has_ended:
                matchers[row] = request.matcher
    return matchers
