"""Requests under a grammar: each waits until its grammar has compiled, and then gets a mask for each of its tokens."""

from concurrent import futures
from typing import TYPE_CHECKING

import numpy as np

from jax_moe.engine.request import Request
from jax_moe.engine.runner import LaunchedStep
from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.matcher import Grammars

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

        matchers = {}
        for row, request in rows.items():
            if request.matcher and not request.finish_reason:
                request.matcher.advance(request.tokens[request.prompt_length + request.matcher.length :])
                if not request.matcher.has_ended:
                    matchers[row] = request.matcher
        if not matchers:
            return None

        masks = self.grammars.masks(matchers, rows=step.bucket.decodes + step.bucket.chunks)
        for row, matcher in matchers.items():
            if error := matcher.error:
                rows[row].grammar_error = f"the schema or grammar failed after {matcher.length} tokens: {error}"
        return masks
