"""Hands each request to a rank, and keeps track of what the ranks report. It takes no part in their steps.

The controller never waits. Its owner receives the reports: the server in `Engines`, and `generate` in `AllRanks`.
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
    """The controller's view of one rank."""

    link: Link | AsyncLink
    status: RankStatus = field(default_factory=RankStatus)
    unsent: Commands = field(default_factory=Commands)
    sent: int = 0  # How many `Commands`.
    silent_since: float | None = field(default_factory=time.monotonic)  # None while the rank is idle.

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
        """Return the ranks that have been in one step for longer than this."""
        now = time.monotonic()
        return [number for number, rank in enumerate(self._ranks) if now - (rank.silent_since or now) > seconds]

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raise `ValueError` for a request that the ranks cannot run. Any thread may call this."""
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
        """Add a request as `Engine.add` does, and return its id. It leaves with the next `send`."""
        new = self._intake.new_request(prompt, params, choice, adapter, cache_salt, bad_words)
        self._commands_for(self.balancer.place(new)).add(new)
        return new.request_id

    def abort(self, request_id: int) -> None:
        if request_id in self.balancer:
            self._commands_for(self.balancer.finish(request_id)).aborted.append(request_id)

    def unload(self, adapter: ServedAdapter) -> None:
        """Have every rank drop the adapter. The requests that use it keep it until they end."""
        for rank in range(len(self._ranks)):
            self._commands_for(rank).unloaded.append(adapter.key)

    def send(self) -> None:
        """Send the waiting commands. All ranks of a group get a message, even an empty one, so they wake together."""
        while self._groups_to_tell:
            first = self._groups_to_tell.pop() * self._info.group_size
            for rank in self._ranks[first : first + self._info.group_size]:
                rank.send()

    def tell_all(self, commands: Commands) -> None:
        """Send the same commands to every rank. All must be idle."""
        for rank in self._ranks:
            rank.unsent = commands
            rank.send()

    def take_report(self, number: int, report: Report) -> list[Update]:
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
