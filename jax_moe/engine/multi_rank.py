"""One front end for the engines of all ranks: rank 0 takes every request, and hands each to the least busy rank.

Before each step, rank 0 sends its `Commands`, and every other rank its `Report`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax_moe.distributed.ranks import ranks_of
from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import Json, NewRequest, Status, Update
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.workload import Workload
from jax_moe.model import Model
from jax_moe.sampling_params import SamplingParams
from jax_moe.validation import ceil_div


@dataclass
class Commands:
    added: list[tuple[int, NewRequest]] = field(default_factory=list)  # Each with the rank that is to run it.
    aborted: list[int] = field(default_factory=list)
    # In place of a step:
    compile_for: Workload | None = None
    shutdown: bool = False

    def to_json(self) -> Json | None:
        if self == Commands():
            return None  # Which takes the ranks one round of messages less.
        return vars(self) | {
            "added": [(rank, new.to_json()) for rank, new in self.added],
            "compile_for": self.compile_for and self.compile_for.to_json(),
        }

    @classmethod
    def from_json(cls, fields: Json | None) -> "Commands":
        if fields is None:
            return cls()
        return cls(
            added=[(rank, NewRequest.from_json(new)) for rank, new in fields["added"]],
            aborted=fields["aborted"],
            compile_for=fields["compile_for"] and Workload.from_json(fields["compile_for"]),
            shutdown=fields["shutdown"],
        )


@dataclass
class Report:
    status: Status
    updates: list[Update]

    def to_json(self) -> Json:
        return {"status": self.status, "updates": [update.to_json() for update in self.updates]}

    @classmethod
    def from_json(cls, fields: Json) -> "Report":
        return cls(Status(*fields["status"]), [Update.from_json(update) for update in fields["updates"]])


class Coordinator(Engine):
    """Rank 0's engine, which also speaks for the others."""

    def __init__(self, model: Model, options: EngineOptions, seed: int | None) -> None:
        super().__init__(model, options, seed)
        self._rank_of: dict[int, int] = {}  # Of each unfinished request.
        self._load = [0] * self.ranks.size
        self._commands = Commands()
        self._statuses: dict[int, Status] = {}

    @property
    def status(self) -> Status:
        return Status(*map(sum, zip(super().status, *self._statuses.values(), strict=True)))

    @property
    def wants_requests(self) -> bool:
        return min(self._load) < self.limits.slots + self.limits.chunks

    def submit(self, new: NewRequest) -> None:
        rank = self._load.index(min(self._load))
        self._load[rank] += 1
        self._rank_of[new.request_id] = rank
        if rank == 0:
            super().submit(new)
        else:
            self._commands.added.append((rank, new))

    def abort(self, request_id: int) -> None:
        if request_id not in self._rank_of:
            return
        if self._forget(request_id) == 0:
            super().abort(request_id)
        else:
            self._commands.aborted.append(request_id)

    def step(self) -> list[Update]:
        updates = self._exchange(self._commands)
        self._commands = Commands()
        updates += super().step()

        # Another rank may have sent an update before it heard of an abort.
        updates = [update for update in updates if update.request_id in self._rank_of]
        for update in updates:
            if update.is_last:
                self._forget(update.request_id)
        return updates

    def workload(self, prompts: Sequence[tuple[int, SamplingParams]]) -> Workload:
        longest_first = sorted(prompts, key=lambda prompt: -prompt[0])
        return super().workload(longest_first[: ceil_div(len(prompts), self.ranks.size)])

    def compile_for(self, workload: Workload, progress: bool) -> None:
        self._exchange(Commands(compile_for=workload))
        super().compile_for(workload, progress)

    def shutdown(self) -> None:
        """Let the other ranks return from `follow`."""
        self._exchange(Commands(shutdown=True))

    def _exchange(self, commands: Commands) -> list[Update]:
        updates = []
        for rank, fields in enumerate(self.ranks.all_gather(commands.to_json())):
            if rank > 0 and fields is not None:
                report = Report.from_json(fields)
                self._statuses[rank] = report.status
                updates += report.updates
        return updates

    def _forget(self, request_id: int) -> int:
        rank = self._rank_of.pop(request_id)
        self._load[rank] -= 1
        return rank


def follow(engine: Engine) -> None:
    """Run what the `Coordinator` sends, until it shuts down."""
    updates: list[Update] = []
    status = None
    while True:
        has_news = bool(updates) or engine.status != status
        status = engine.status
        messages = engine.ranks.all_gather(Report(status, updates).to_json() if has_news else None)
        commands = Commands.from_json(messages[0])
        updates = []

        if commands.shutdown:
            return
        if commands.compile_for:
            engine.compile_for(commands.compile_for, progress=False)
            continue

        for rank, new in commands.added:
            if rank == engine.ranks.rank:
                engine.submit(new)
        for request_id in commands.aborted:
            engine.abort(request_id)
        updates = engine.step()


def engine_for(model: Model, options: EngineOptions, seed: int | None) -> Engine:
    """Rank 0's takes every request. The other ranks give theirs to `follow`."""
    ranks = ranks_of(model.mesh)
    if ranks.size > 1 and ranks.rank == 0:
        return Coordinator(model, options, seed)
    return Engine(model, options, seed)
