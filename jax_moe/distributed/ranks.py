"""Agreement between ranks, on the host. Every rank must make the same calls in the same order."""

import abc
import atexit
import enum
import functools
import json
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import TracebackType
from typing import NamedTuple

import jax
import numpy as np

from bridge.exchange import group
from jax_moe.distributed.watchdog import Watchdog
from jax_moe.textfile import JsonObject, JsonValue

_MESSAGE_NUMBERS = 4  # Every message has one shape, so ranks that are out of step can tell, and say so.


class SharedError(ValueError):
    """Raised on every rank at once. Its message names the rank at fault."""


class Ranks(abc.ABC):
    """The processes that run one model, as one of them sees them."""

    rank: int
    size: int

    @abc.abstractmethod
    def all_max(self, *numbers: int) -> tuple[int, ...]:
        """The largest of each number over the ranks."""

    @abc.abstractmethod
    def all_gather(self, value: JsonValue) -> list[JsonValue]:
        """Every rank's value. It travels as JSON, so a tuple may come back as a list."""

    @abc.abstractmethod
    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in the order of the ranks."""

    @abc.abstractmethod
    def synchronized(self) -> AbstractContextManager[None]:
        """Wait for every rank at the end of the block; bad input on any is raised on all."""

    @abc.abstractmethod
    def abort(self, error: BaseException) -> None:
        """End the job, since the other ranks are waiting for this one."""

    def check_same(self, what: str, settings: JsonObject) -> None:
        gathered = self.all_gather(settings)
        for rank, theirs in enumerate(gathered):
            for name, first in gathered[0].items():
                if rank > 0 and theirs[name] != first:
                    raise SharedError(f"rank {rank} has {what}: its {name} is {theirs[name]}, rank 0's is {first}")


class SingleRank(Ranks):
    """A process on its own, which has nobody to wait for or to tell."""

    rank = 0
    size = 1

    def all_max(self, *numbers: int) -> tuple[int, ...]:
        return numbers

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


class _Message(NamedTuple):
    activity: _Activity
    numbers: list[int]


class JobRanks(Ranks):
    """All the processes of a `jax.distributed` job. From its start on, a rank that fails ends the others."""

    def __init__(self) -> None:
        self._group = group.world()
        self.rank = self._group.rank
        self.size = self._group.size

        hosts = self._group.hosts
        is_first_on_host = hosts.index(hosts[self.rank]) == self.rank
        self._watchdog = Watchdog(prints_errors=is_first_on_host)
        sys.excepthook = self._on_uncaught
        atexit.register(self._leave)

    def all_max(self, *numbers: int) -> tuple[int, ...]:
        rows = self._gather_numbers(_Activity.STEPPING, numbers)
        return tuple(max(column) for column in zip(*rows, strict=True))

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
        for rank, message in enumerate(messages):
            if message is not None:
                raise SharedError(f"rank {rank}: {message}") from failure

    def abort(self, error: BaseException) -> None:
        reason = " ".join(str(error).split()) or type(error).__name__
        if not isinstance(error, SharedError):
            reason = f"rank {self.rank} failed: {reason}"
        self._watchdog.fail(reason)

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = [row[0] for row in self._gather_numbers(_Activity.GATHERING, [len(data)])]
        if not any(sizes):  # The usual case, which then takes one round of messages.
            return [b""] * self.size
        return self._group.gather_bytes(data, sizes)

    def _gather_numbers(self, activity: _Activity, numbers: Sequence[int]) -> list[list[int]]:
        messages = self._exchange(activity, numbers)
        for rank, message in enumerate(messages):
            if message.activity != activity:
                raise SharedError(
                    f"rank {rank} {_DESCRIPTIONS[message.activity]} while rank {self.rank} {_DESCRIPTIONS[activity]}: "
                    "all must make every call"
                )
        return [message.numbers[: len(numbers)] for message in messages]

    def _exchange(self, activity: _Activity, numbers: Sequence[int]) -> list[_Message]:
        padding = [0] * (_MESSAGE_NUMBERS - len(numbers))
        rows = self._group.gather_numbers([activity.value, *numbers, *padding])
        return [_Message(_Activity(row[0]), row[1:]) for row in rows]

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        traceback.print_exception(error)
        self.abort(error)

    def _leave(self) -> None:
        """Tell any rank that still expects this one, and stay until all are done: they may be using its memory."""
        self._watchdog.expect_exits()
        try:
            while True:
                messages = self._exchange(_Activity.LEAVING, numbers=[])
                if all(message.activity == _Activity.LEAVING for message in messages):
                    break
        except RuntimeError as error:
            self.abort(error)
        self._watchdog.stop()

        # JAX closes the coordinator next. A GPU's client lives as long as any array does, and would warn of that.
        if jax.config.values["jax_logging_level"] == "NOTSET":
            jax.config.update("jax_logging_level", "ERROR")


@functools.cache
def everyone() -> Ranks:
    return JobRanks() if jax.process_count() > 1 else SingleRank()


def ranks_of(mesh: jax.sharding.Mesh | None) -> Ranks:
    return SingleRank() if mesh is None or mesh.size == 1 else everyone()
