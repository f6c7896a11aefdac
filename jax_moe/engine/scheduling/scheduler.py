"""Decides what each step runs. It never needs a token's value, so it can run steps ahead of the device.

Requests run in the order in which they came, and only the youngest is ever preempted. The oldest fits the cache on its
own, so it always advances, and nothing starves.

A step may give a request any number of tokens up to a bound. The scheduler reserves pages for the bound, the device
keeps the true length, and `accept` settles the difference.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.engine.limits import Limits
from jax_moe.engine.scheduling.allocator import Allocator
from jax_moe.engine.scheduling.lora_slots import LoraSlots
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.speculation.policy import DraftPolicy


class Scheduled(NamedTuple):
    """One request's queries in a step."""

    request: Request
    query_count: int
    start: int | None  # The first one's position. None for a decode, whose position and tokens only the device knows.
    max_tokens: int  # That the launch may give the request. Zero if more of its prompt is to come.
    pages: Sequence[int]  # For full attention. The request may have given them up by the time the results come.


class Plan(NamedTuple):
    scheduled: Sequence[Scheduled] = ()
    steps: int = 1  # More than one for multi-step decoding.
    has_drafts: bool = False  # If so, all tokens of a decode but the first are drafts.

    @property
    def tokens(self) -> int:
        return sum(each.query_count for each in self.scheduled)


class Budget(NamedTuple):
    """What the ranks of a group have agreed for a launch, before each plans its own part."""

    steps: int
    tokens: int  # With decodes, which never wait for it.


class Scheduler:
    def __init__(self, limits: Limits, draft_policy: DraftPolicy | None = None) -> None:
        self.limits = limits
        self.draft_policy = draft_policy
        self.allocator = Allocator(limits)
        self.free_slots = list(reversed(range(limits.slots)))
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.preemptions = 0
        self._lora_slots = LoraSlots(limits.lora_slots)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self, budget: Budget | None = None) -> Plan:
        """Plan the next launch, and count it as run. A rank that cannot take all the budget's steps sits them out."""
        if self.limits.window:
            for request in self.running:
                self.allocator.release_behind_window(request)

        if budget is None:
            plan = self._multi_step_plan(self._wants_drafts())
        elif budget.steps > 1:  # Ranks cannot agree on a program that holds each one's drafts.
            plan = self._multi_step_plan(has_drafts=False) or Plan(steps=budget.steps)
        else:
            plan = None
        if plan:
            return plan

        decoding = [request for request in list(self.running) if self._reserve_decode(request)]
        # Attention reads a common prefix once for neighbours in the batch.
        decoding.sort(key=lambda request: request.pages.full[0])
        tokens = budget.tokens if budget else self.limits.step_tokens
        prompts = self._schedule_prompts(min(tokens - len(decoding), self.limits.prompt_tokens))
        if decoding and not prompts and self._wants_drafts():
            return Plan(self._decodes_with_drafts(decoding), has_drafts=True)
        return Plan([self._decode(request, 1) for request in decoding] + prompts)

    def decode_steps_available(self) -> int:
        """Return how many steps a group's next launch can run, unless a request comes or ends; or 0 when idle."""
        if not self.running and not self.waiting:
            return 0
        has_room = self._allows_multi_step() and all(self._reserve_steps(request, 1) for request in self.running)
        return self.limits.multi_step if has_room and not self._wants_drafts() else 1

    def backlog(self) -> int:
        """Return about how many prompt tokens could run now: those of the prompt begun, and of those that have room."""
        tokens = sum(len(each.tokens) - each.computed for each in self.running[-1:] if not each.decoding)
        room = self.allocator.pages.free * self.limits.page_size
        for request in itertools.islice(self.waiting, len(self.free_slots)):
            room -= len(request.tokens)
            if room < 0:
                break
            tokens += len(request.tokens)
        return tokens

    def accept(self, request: Request, token_ids: Sequence[int], max_tokens: int) -> list[int]:
        """Take the tokens of a launch that was allowed `max_tokens`, and return those up to the request's end."""
        request.pending -= max_tokens
        if request.decoding:
            request.computed -= max_tokens - len(token_ids)

        reply = request.tokens.reply
        known = len(reply)
        reason = None
        for token in token_ids:
            reply.append(token)
            if token in request.stop_ids:
                reason = "stop"
            elif len(request.tokens) >= request.max_length:
                reason = "length"
            if reason:
                break

        self.allocator.publish(request)
        if reason:
            self.finish(request, reason)
        return reply[known:]

    def finish(self, request: Request, reason: str) -> None:
        if request.finish_reason is not None:
            return
        request.finish_reason = reason
        if request.slot is None:
            self.waiting.remove(request)
        else:
            self._release(request)

    def rewind(self, request: Request) -> None:
        """Go on from the tokens that the host has accepted, although the device is past them. That happens once."""
        request.is_stale = request.pending > 0
        if request.slot is not None:
            self._release(request)
            self.waiting.appendleft(request)

    def discard(self, request: Request, max_tokens: int) -> None:
        """Drop the tokens of a launch that was in flight when the request was rewound."""
        request.pending -= max_tokens
        request.is_stale = request.pending > 0

    def _wants_drafts(self) -> bool:
        policy = self.draft_policy
        if policy is None or not self.limits.allows_drafts(len(self.running)):
            return False
        return policy.wants_drafts and policy.expects_drafts(self.running)

    def _multi_step_plan(self, has_drafts: bool) -> Plan | None:
        """Plan several steps in one launch, if there are only a few requests and each has that far to go."""
        if not self._allows_multi_step():
            return None
        drafts = self.draft_policy.lengths(self.running) if self.draft_policy and has_drafts else itertools.repeat(0)
        counts = {request: 1 + count for request, count in zip(self.running, drafts, strict=False)}
        if not all(itertools.starmap(self._reserve_steps, counts.items())):
            return None

        steps = self.limits.multi_step
        return Plan([self._decode(request, count, steps) for request, count in counts.items()], steps, has_drafts)

    def _allows_multi_step(self) -> bool:
        limits = self.limits
        if limits.multi_step == 1 or self.waiting or not 0 < len(self.running) <= limits.multi_step_requests:
            return False
        return all(request.decoding and not request.is_masked for request in self.running)

    def _reserve_steps(self, request: Request, tokens_per_step: int) -> bool:
        end = request.computed + self.limits.multi_step * tokens_per_step
        return end < request.max_length and self.allocator.grow(request, end) == end

    def _reserve_decode(self, request: Request) -> bool:
        """Find a page for the request's next token, if it has one to come. That may preempt the request itself."""
        end = request.computed + 1
        while request.decoding and end < request.max_length:
            if self.allocator.grow(request, end) == end:
                return True
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        return False

    def _decodes_with_drafts(self, requests: Sequence[Request]) -> list[Scheduled]:
        """Schedule each decode with its drafts. Drafts get only pages that are free, so they preempt nobody."""
        assert self.draft_policy is not None
        decodes = []
        for request, drafts in zip(requests, self.draft_policy.lengths(requests), strict=True):
            end = self.allocator.grow(request, min(request.computed + 1 + drafts, request.max_length - 1))
            decodes.append(self._decode(request, end - request.computed))
        return decodes

    def _decode(self, request: Request, count: int, steps: int = 1) -> Scheduled:
        max_tokens = count * steps
        request.computed += max_tokens
        request.pending += max_tokens
        return Scheduled(request, count, None, max_tokens, request.pages.full)

    def _schedule_prompts(self, budget: int) -> list[Scheduled]:
        """Run the tokens that the host knows: a prompt, or all that a preempted request had."""
        pieces = []
        while budget > 0 and (request := self._unfinished_prompt() or self._admit()):
            start = request.computed
            request.computed = self.allocator.grow(request, min(len(request.tokens), start + budget))
            self.allocator.publish(request)
            request.decoding = request.computed == len(request.tokens)
            request.pending += request.decoding

            if count := request.computed - start:
                pieces.append(Scheduled(request, count, start, int(request.decoding), request.pages.full))
            if not request.decoding:
                break
            budget -= count
        return pieces

    def _unfinished_prompt(self) -> Request | None:
        """Return the running request that is still in its prompt. Only the youngest can be."""
        return self.running[-1] if self.running and not self.running[-1].decoding else None

    def _admit(self) -> Request | None:
        """Start the oldest waiting request, if there is room for it."""
        if not self.free_slots or not (admissible := self._lora_slots.first_admissible(self.waiting, self.running)):
            return None
        request, lora_slot = admissible
        # A preempted request is computed again from its tokens, so the host must have them all.
        if request.pending or not self.allocator.admit(request):
            return None

        request.slot = self.free_slots.pop()
        self._lora_slots.assign(request, lora_slot)
        if not request.has_run:  # Later it finds its own pages.
            request.unsent.cached_tokens = request.computed
            request.unsent.queued_seconds = time.monotonic() - request.arrived
        request.has_run = True
        self.waiting.remove(request)
        self.running.append(request)
        return request

    def _release(self, request: Request) -> None:
        assert request.slot is not None
        self.allocator.release(request)
        self.running.remove(request)
        self.free_slots.append(request.slot)
        request.slot = None
        request.computed = 0
        request.decoding = False
