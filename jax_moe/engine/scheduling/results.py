"""Turns the arrays of a finished launch into an `Update` for each request that got tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_moe.engine.messages import PositionLogprobs, Update
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.routing_log import RoutingLog
from jax_moe.engine.scheduling.scheduler import Plan, Scheduled, Scheduler
from jax_moe.engine.speculation.policy import DraftPolicy, Outcome
from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplerTier


class Failure(NamedTuple):
    """What ends a request once it has had this many tokens of a launch, unless it ends before."""

    after: int
    error: str
    is_bad_request: bool


class Logprobs(NamedTuple):
    """The arrays of `ops.sampling.logprobs.TokenLogprobs`, on the host."""

    logprob: np.ndarray
    rank: np.ndarray
    top_ids: np.ndarray
    top_logprobs: np.ndarray


class Results(NamedTuple):
    """Arrays by draw are [requests, draws, ...]. Those by token follow the plan's queries."""

    token_ids: np.ndarray  # By draw.
    counts: np.ndarray  # [requests]: the draws that count. The others follow a rejected draft.
    finite_counts: np.ndarray  # [requests]: the draws before the first whose logits are NaN or infinite.
    drafted: np.ndarray  # [steps, requests]
    accepted: np.ndarray  # [steps, requests]: of those drafts.
    logprobs: Logprobs | None = None  # By draw.
    expert_ids: np.ndarray | None = None  # By draw.
    prompt_logprobs: Logprobs | None = None  # By token.
    prompt_expert_ids: np.ndarray | None = None  # By token.


def process_results(
    plan: Plan,
    results: Results,
    grammar_failures: Mapping[Request, Failure],
    scheduler: Scheduler,
    routing_log: RoutingLog | None,
) -> list[Update]:
    """Return the updates of one launch. A request that has finished since the launch gets none."""
    if scheduler.draft_policy:
        _tell_policy(scheduler.draft_policy, plan, results)
    by_request = (each.tolist() for each in (results.token_ids, results.counts, results.finite_counts))
    updates = []
    first_token = 0

    for row, (scheduled, token_ids, count, finite_count) in enumerate(zip(plan.scheduled, *by_request, strict=False)):
        request = scheduled.request
        if scheduled.start is not None:
            _keep_prompt_results(scheduled, scheduled.start, first_token, results, routing_log)
        first_token += scheduled.query_count
        if request.finish_reason or not scheduled.max_tokens:
            continue
        if request.is_stale:
            scheduler.discard(request, scheduled.max_tokens)
            continue

        failure = grammar_failures.get(request)
        if finite_count < count and not (failure and failure.after <= finite_count):
            failure = Failure(
                finite_count, "the logits are not finite: the model's weights hold NaN, or overflow", False
            )
        update = _accept(scheduler, scheduled, token_ids[:count], failure)
        if update.token_ids:
            _add_details(update, scheduled, results, row, routing_log)
        if update.token_ids or update.is_last:
            updates.append(update)
    return updates


def _tell_policy(policy: DraftPolicy, plan: Plan, results: Results) -> None:
    if plan.has_drafts:
        requests = [each.request for each in plan.scheduled]
        for drafted, accepted in zip(results.drafted.tolist(), results.accepted.tolist(), strict=True):
            policy.note_drafts(list(map(Outcome, requests, drafted, accepted)))
    else:
        policy.note_plain_steps(plan.steps)


def _accept(scheduler: Scheduler, scheduled: Scheduled, token_ids: list[int], failure: Failure | None) -> Update:
    """Give the request its tokens, up to a failure or to a banned one, which is then drawn again."""
    request = scheduled.request
    if failure and failure.after >= len(token_ids):  # It lies after a rejected draft.
        failure = None
    if failure:
        token_ids = token_ids[: failure.after]
    bad_words = request.bad_words
    banned = bad_words.first_among(token_ids, request.tokens) if bad_words and not bad_words.are_masked else None

    accepted = scheduler.accept(request, token_ids[:banned], scheduled.max_tokens)
    if request.finish_reason:
        return Update(request.id, accepted, request.finish_reason)
    if bad_words and banned is not None:
        bad_words.are_masked = True
        request.variant = request.variant._replace(tier=SamplerTier.FULL)
        scheduler.rewind(request)
    elif failure:
        scheduler.finish(request, "error")
        return Update(request.id, accepted, error=failure.error, is_bad_request=failure.is_bad_request)
    return Update(request.id, accepted)


def _add_details(
    update: Update, scheduled: Scheduled, results: Results, row: int, routing_log: RoutingLog | None
) -> None:
    request = scheduled.request
    unsent = request.unsent
    count = len(update.token_ids)
    if len(request.tokens.reply) == count:
        update.cached_tokens = unsent.cached_tokens
        update.queued_seconds = unsent.queued_seconds
        update.prompt_logprobs = unsent.prompt_logprobs

    if request.params.logprobs is not None:
        assert results.logprobs is not None
        update.logprobs = _logprobs(results.logprobs, (row, slice(count)), update.token_ids, request.params.logprobs)

    if routing_log is not None:
        assert results.expert_ids is not None
        if scheduled.start is None:
            routing_log.write(scheduled.pages, unsent.routed, results.expert_ids[row, :count])
            _keep_routing(request, results.expert_ids[row, :count])
        update.routed_experts, unsent.routing = unsent.routing, []


def _keep_prompt_results(
    scheduled: Scheduled, start: int, first_token: int, results: Results, routing_log: RoutingLog | None
) -> None:
    """Keep a prompt's logprobs and routing. A preempted request skips the positions that it has results for."""
    request = scheduled.request
    unsent = request.unsent
    end = start + scheduled.query_count

    if routing_log is not None:  # Even if the request has finished, since others may have found its pages.
        assert results.prompt_expert_ids is not None
        routing_log.write(scheduled.pages, start, results.prompt_expert_ids[first_token:][: scheduled.query_count])
        if unsent.routed < end:  # That is more than these queries after a cached prefix.
            _keep_routing(request, routing_log.read(scheduled.pages, unsent.routed, end))

    if request.params.prompt_logprobs is not None and not request.tokens.reply:
        assert results.prompt_logprobs is not None
        scored = len(unsent.prompt_logprobs)
        following = request.tokens.prompt[scored + 1 : end + 1]
        first = first_token + scored - start
        at = slice(first, first + len(following))
        unsent.prompt_logprobs += _logprobs(results.prompt_logprobs, at, following, request.params.prompt_logprobs)


def _keep_routing(request: Request, expert_ids: np.ndarray) -> None:
    request.unsent.routing.append(expert_ids.copy())  # A view would keep the whole step's array.
    request.unsent.routed += len(expert_ids)


def _logprobs(
    scores: Logprobs, at: slice | tuple[int, slice], token_ids: Sequence[int], count: int
) -> list[PositionLogprobs]:
    """Return the logprobs at each position: its own token's first, and then those of the `count` likeliest."""
    own = map(Logprob, scores.logprob[at].tolist(), scores.rank[at].tolist())
    positions = [{token: logprob} for token, logprob in zip(token_ids, own, strict=True)]
    if not count:
        return positions

    likeliest = (scores.top_ids[at][:, :count].tolist(), scores.top_logprobs[at][:, :count].tolist())
    for position, ids, logprobs in zip(positions, *likeliest, strict=True):
        for rank, (token, logprob) in enumerate(zip(ids, logprobs, strict=True), 1):
            if logprob > -math.inf:  # Otherwise it could not be drawn.
                position.setdefault(token, Logprob(logprob, rank))
    return positions
