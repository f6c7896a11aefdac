"""Hands each request to a rank, and keeps track of what the ranks report. It takes no part in their steps.

It never waits. Its owner receives the reports: a server on its event loop, and `generate` in `AllRanks.step`.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from jax_moe.engine.intake import EngineInfo, Intake
from jax_moe.engine.messages import ServedAdapter, Update
from jax_moe.frontend.balancer import Balancer
from jax_moe.frontend.link import AsyncLink, Link, decode, encode
from jax_moe.frontend.rank_messages import Commands, RankStatus, Report
from jax_moe.sampling_params import SamplingParams


@dataclass
class _Rank:
    """What the controller knows of one."""

    link: Link | AsyncLink
    status: RankStatus = field(default_factory=RankStatus)
    unsent: Commands = field(default_factory=Commands)
    sent: int = 0
    silent_since: float | None = field(default_factory=time.monotonic)  # None while it is asleep.

    def send(self) -> None:
        self.link.send(self.unsent)
        self.unsent = Commands()
        self.sent += 1
        self.silent_since = self.silent_since or time.monotonic()


class Controller:
    """Add no request before `all_idle` has once been true: each rank's first report says that it is ready."""

    def __init__(self, info: EngineInfo, links: Sequence[Link | AsyncLink]) -> None:
        self._info = info
        self._intake = Intake(info)
        self._ranks = [_Rank(link) for link in links]
        self._groups_to_tell: set[int] = set()

    @functools.cached_property
    def balancer(self) -> Balancer:
        return Balancer(self._info.limits, [rank.status.engine.pages for rank in self._ranks], self._info.group_size)

    @property
    def statuses(self) -> list[RankStatus]:
        return [rank.status for rank in self._ranks]

    @property
    def all_idle(self) -> bool:
        return not self._groups_to_tell and all(rank.silent_since is None for rank in self._ranks)

    def stalled_ranks(self, seconds: float) -> list[int]:
        """Return those that have been in one step for longer than this."""
        now = time.monotonic()
        return [number for number, rank in enumerate(self._ranks) if now - (rank.silent_since or now) > seconds]

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Any thread may call this."""
        self._intake.check(prompt, params)
        try:  # A message that cannot be sent, or read, would end the job.
            decode(encode(params), SamplingParams)
        except (OverflowError, UnicodeError, msgspec.ValidationError) as error:
            raise ValueError(f"a sampling option has a value that the engine cannot take: {error}") from None

    def add(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        choice: int = 0,
        adapter: ServedAdapter | None = None,
        cache_salt: str | None = None,
        bad_words: Sequence[Sequence[int]] = (),
    ) -> int:
        """As `Engine.add`, but the request leaves only with the next `send`."""
        new = self._intake.new_request(prompt, params, choice, adapter, cache_salt, bad_words)
        self._commands_for(self.balancer.place(new)).add(new)
        return new.request_id

    def abort(self, request_id: int) -> None:
        if request_id in self.balancer:
            self._commands_for(self.balancer.finish(request_id)).aborted.append(request_id)

    def unload(self, adapter: ServedAdapter) -> None:
        """The requests that have been added keep it until they end."""
        for rank in range(len(self._ranks)):
            self._commands_for(rank).unloaded.append(adapter.key)

    def send(self) -> None:
        while self._groups_to_tell:
            first = self._groups_to_tell.pop() * self._info.group_size
            for rank in self._ranks[first : first + self._info.group_size]:
                rank.send()

    def tell_all(self, commands: Commands) -> None:
        """Every rank must be asleep."""
        for rank in self._ranks:
            rank.unsent = commands
            rank.send()

    def take(self, number: int, report: Report) -> list[Update]:
        """Note the report of the rank with this number, and return its updates."""
        rank = self._ranks[number]
        rank.status = report.status
        rank.silent_since = None if report.idle_after == rank.sent else time.monotonic()

        # A rank may have sent an update before it heard of an abort.
        updates = [update for update in report.updates if update.request_id in self.balancer]
        for update in updates:
            self.balancer.extend(update.request_id, update.token_ids)
            if update.is_last:
                self.balancer.finish(update.request_id)
        return updates

    def _commands_for(self, rank: int) -> Commands:
        self._groups_to_tell.add(rank // self._info.group_size)
        return self._ranks[rank].unsent
