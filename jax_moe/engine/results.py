"""From the arrays of a finished step to an `Update` for each request that got tokens."""

import math

import numpy as np

from jax_moe.engine.messages import PositionLogprobs, Update
from jax_moe.engine.request import Request
from jax_moe.engine.runner import StepResult
from jax_moe.engine.scheduler import ScheduledChunk, Scheduler
from jax_moe.engine.steps import NOT_FINITE
from jax_moe.ops.logprobs import TokenLogprobs
from jax_moe.outputs import Logprob

_FAILED = "error"


def process_results(result: StepResult, scheduler: Scheduler) -> list[Update]:
    """A request that has finished since the step was launched gets nothing from it."""
    plan = result.plan
    tokens_by_row = result.output.token_ids.T.tolist()
    updates = []

    for row, (request, max_tokens) in enumerate(plan.decodes):
        if request.finish_reason:
            continue
        token_ids = _accept(scheduler, request, tokens_by_row[row], max_tokens)
        if result.output.expert_ids is not None:
            _keep_routing(request, np.asarray(result.output.expert_ids[: len(token_ids), row]))
        updates.append(_update(request, token_ids, result, row))

    for index, chunk in enumerate(plan.chunks):
        if chunk.request.finish_reason:
            continue
        row = result.layout.decodes + index
        _keep_chunk_results(chunk, result, index)
        if chunk.samples:
            token_ids = _accept(scheduler, chunk.request, tokens_by_row[row], 1)
            updates.append(_update(chunk.request, token_ids, result, row))
    return updates


def _accept(scheduler: Scheduler, request: Request, token_ids: list[int], max_tokens: int) -> list[int]:
    """A token that is not finite fails its request, unless the request has ended before it."""
    if NOT_FINITE not in token_ids:
        return scheduler.accept(request, token_ids, max_tokens)
    accepted = scheduler.accept(request, token_ids[: token_ids.index(NOT_FINITE)], max_tokens)
    scheduler.finish(request, _FAILED)
    return accepted


def _update(request: Request, token_ids: list[int], result: StepResult, row: int) -> Update:
    if request.finish_reason == _FAILED:
        return Update(request.id, [], error="the logits are not finite: the model's weights hold NaN, or overflow")
    update = Update(request.id, token_ids, request.finish_reason)

    if len(request.tokens) - len(token_ids) == request.prompt_length:
        update.cached_tokens = request.cached_tokens
        update.prompt_logprobs = request.prompt_logprobs

    if (count := request.params.logprobs) is not None:
        assert result.output.logprobs is not None
        for step, token in enumerate(token_ids):
            update.logprobs.append(_position_logprobs(result.output.logprobs, (step, row), token, count))

    if request.unsent_routing:
        update.routed_experts = request.unsent_routing
        request.unsent_routing = []
    return update


def _keep_chunk_results(chunk: ScheduledChunk, result: StepResult, index: int) -> None:
    """A preempted request passes positions again whose results it has already."""
    request = chunk.request
    end = chunk.start + chunk.length

    if (count := request.params.prompt_logprobs) is not None:
        assert result.prompt_logprobs is not None
        for position in range(len(request.prompt_logprobs), min(end, request.prompt_length - 1)):
            at = (index, position - chunk.start)
            token = request.tokens[position + 1]
            request.prompt_logprobs.append(_position_logprobs(result.prompt_logprobs, at, token, count))

    if result.output.expert_ids is not None:
        first = result.layout.decodes + index * result.layout.chunk_size
        routing = np.asarray(result.output.expert_ids[0, first : first + chunk.length])
        _keep_routing(request, routing[request.routed - chunk.start :])


def _keep_routing(request: Request, expert_ids: np.ndarray) -> None:
    request.unsent_routing.append(expert_ids.copy())  # A view would keep the whole step's array.
    request.routed += len(expert_ids)


def _position_logprobs(scores: TokenLogprobs, at: tuple[int, int], token: int, count: int) -> PositionLogprobs:
    """The token itself first, and then the `count` likeliest."""
    position = {token: Logprob(float(scores.logprob[at]), int(scores.rank[at]))}
    likeliest = zip(scores.top_ids[at][:count].tolist(), scores.top_logprobs[at][:count].tolist(), strict=True)
    for rank, (other, logprob) in enumerate(likeliest, 1):
        if logprob > -math.inf:  # Otherwise it could not be drawn.
            position.setdefault(other, Logprob(logprob, rank))
    return position
