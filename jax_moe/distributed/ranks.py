"""Agreement between ranks, on the host. Every rank must make the same calls in the same order."""

import abc
import atexit
import enum
import functools
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import TracebackType

import jax
import numpy as np

from bridge.exchange import Channel, Round, group, meshes
from jax_moe.distributed.watchdog import Watchdog
from jax_moe.textfile import JsonObject, JsonValue

_MESSAGE_NUMBERS = 8  # Every message has one shape, so ranks that are out of step can tell, and say so.
_POLL_SECONDS = 0.005


class SharedError(ValueError):
    """Raised on every rank at once. Its message names the rank at fault."""


class Ranks(abc.ABC):
    """A job's processes, or those of one expert group, as one of them sees them."""

    rank: int  # Among these.
    size: int

    @abc.abstractmethod
    def all_numbers(self, *numbers: int) -> list[Sequence[int]]:
        """Return every rank's numbers, with one round of messages."""

    @abc.abstractmethod
    def all_gather(self, value: JsonValue) -> list[JsonValue]:
        """Return every rank's value. It travels as JSON, so a tuple may come back as a list."""

    @abc.abstractmethod
    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Return every rank's rows, in the order of the ranks."""

    @abc.abstractmethod
    def synchronized(self) -> AbstractContextManager[None]:
        """Wait for every rank at the end of the block; bad input on any is raised on all."""

    @abc.abstractmethod
    def abort(self, error: BaseException) -> None:
        """End the job, since the other ranks are waiting for this one."""

    def all_max(self, *numbers: int) -> tuple[int, ...]:
        """Return the largest of each number over the ranks."""
        return tuple(max(column) for column in zip(*self.all_numbers(*numbers), strict=True))

    def check_same(self, what: str, settings: JsonObject) -> None:
        """Raise `SharedError` on every rank if any has other settings than rank 0."""
        gathered = self.all_gather(settings)
        for rank, theirs in enumerate(gathered):
            for name, first in gathered[0].items():
                if rank > 0 and theirs[name] != first:
                    raise SharedError(f"rank {rank} has {what}: its {name} is {theirs[name]}, rank 0's is {first}")


class SingleRank(Ranks):
    """A process on its own, which has nobody to wait for or to tell."""

    rank = 0
    size = 1

    def all_numbers(self, *numbers: int) -> list[Sequence[int]]:
        return [numbers]

    def all_gather(self, value: JsonValue) -> list[JsonValue]:
        return [value]

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def synchronized(self) -> AbstractContextManager[None]:
        return nullcontext()

    def abort(self, error: BaseException) -> None:
        pass


class _Activity(enum.IntEnum):
    STEPPING = 0
    GATHERING = 1
    LEAVING = 2


_DESCRIPTIONS = {
    _Activity.STEPPING: "is stepping its engine",
    _Activity.GATHERING: "is exchanging data",
    _Activity.LEAVING: "has exited",
}


class ConnectedRanks(Ranks):
    """Several ranks of a job. Errors name each by its number in the job."""

    def __init__(self, channel: Channel, members: range, own: int, abort: Callable[[BaseException], None]) -> None:
        self.rank = members.index(own)
        self.size = len(members)
        self._channel = channel
        self._members = members
        self._abort = abort

    def all_numbers(self, *numbers: int) -> list[Sequence[int]]:
        return self._gather_numbers(_Activity.STEPPING, numbers)

    def all_gather(self, value: JsonValue) -> list[JsonValue]:
        data = b"" if value is None else json.dumps(value).encode()
        return [json.loads(part or b"null") for part in self._gather_bytes(data)]

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        data = b"".join(self._gather_bytes(rows.tobytes()))
        return np.frombuffer(data, rows.dtype).reshape(-1, *rows.shape[1:])

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            failure = error

        messages = self.all_gather(None if failure is None else str(failure))
        for rank, message in zip(self._members, messages, strict=True):
            if message is not None:
                raise SharedError(f"rank {rank}: {message}") from failure

    def abort(self, error: BaseException) -> None:
        self._abort(error)

    def say_leaving(self) -> Round:
        return self._send(_Activity.LEAVING, numbers=[])

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = [row[0] for row in self._gather_numbers(_Activity.GATHERING, [len(data)])]
        if not any(sizes):  # The usual case, which then takes one round of messages.
            return [b""] * self.size
        return self._channel.gather_bytes(data, sizes)

    def _gather_numbers(self, activity: _Activity, numbers: Sequence[int]) -> list[Sequence[int]]:
        messages = self._send(activity, numbers).result()
        for rank, message in zip(self._members, messages, strict=True):
            if message[0] != activity:
                theirs = f"rank {rank} {_DESCRIPTIONS[_Activity(message[0])]}"
                ours = f"rank {self._members[self.rank]} {_DESCRIPTIONS[activity]}"
                raise SharedError(f"{theirs} while {ours}: all must make every call")
        return [message[1 : 1 + len(numbers)] for message in messages]

    def _send(self, activity: _Activity, numbers: Sequence[int]) -> Round:
        padding = [0] * (_MESSAGE_NUMBERS - len(numbers))
        return self._channel.send_numbers([activity.value, *numbers, *padding])


class _Job:
    """This process's part in a `jax.distributed` job. From its start on, a rank that fails ends the others."""

    def __init__(self) -> None:
        self._rank = jax.process_index()
        self._groups: dict[int, ConnectedRanks] = {}  # By their size.
        self.everyone = self.group(jax.process_count())

        hosts = group.world().hosts
        is_first_on_host = hosts.index(hosts[self._rank]) == self._rank
        self._watchdog = Watchdog(prints_errors=is_first_on_host)
        sys.excepthook = self._on_uncaught
        atexit.register(self._leave)

    def group(self, size: int) -> ConnectedRanks:
        if size not in self._groups:
            own = group.of_size(size)
            self._groups[size] = ConnectedRanks(own.channel, own.members, self._rank, self._abort)
        return self._groups[size]

    def _abort(self, error: BaseException) -> None:
        reason = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, KeyboardInterrupt):
            reason = f"rank {self._rank} was interrupted"
        elif not isinstance(error, SharedError):
            reason = f"rank {self._rank} failed: {reason}"
        self._watchdog.fail(reason)

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        traceback.print_exception(error)
        self._abort(error)

    def _leave(self) -> None:
        """Tell any rank that still expects this one, and stay until all are done: they may be using its memory."""
        self._watchdog.expect_exits()
        try:
            _wait_until_all_leave(list(self._groups.values()))
        except RuntimeError as error:
            self._abort(error)
        self._watchdog.stop()

        # JAX closes the coordinator next. A GPU's client lives as long as any array does, and would warn of that.
        if jax.config.values["jax_logging_level"] == "NOTSET":
            jax.config.update("jax_logging_level", "ERROR")


def _wait_until_all_leave(groups: Sequence[ConnectedRanks]) -> None:
    """Announce the exit in all groups at once, since a peer may be waiting in any. Return once all peers have too."""
    rounds = {ranks: ranks.say_leaving() for ranks in groups}
    while rounds:
        time.sleep(_POLL_SECONDS)
        for ranks in [ranks for ranks, sent in rounds.items() if sent.is_done]:
            if any(message[0] != _Activity.LEAVING for message in rounds.pop(ranks).result()):
                rounds[ranks] = ranks.say_leaving()


@functools.cache
def _job() -> _Job:
    return _Job()


def everyone() -> Ranks:
    """Return all the ranks of the job."""
    return _job().everyone if jax.process_count() > 1 else SingleRank()


def ranks_of(mesh: jax.sharding.Mesh | None) -> Ranks:
    """Return the ranks that a model on this mesh spans."""
    return SingleRank() if mesh is None or mesh.size == 1 else everyone()


def group_of(mesh: jax.sharding.Mesh | None) -> Ranks:
    """Return the ranks with which this one shares the experts."""
    size = meshes.group_size(mesh)
    return SingleRank() if size == 1 else _job().group(size)
