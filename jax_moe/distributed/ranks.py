"""Agreement between ranks, on the host. Every rank must make the same calls in the same order."""

import atexit
import functools
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from bridge.exchange import group
from jax_moe.distributed.watchdog import Watchdog

_NUMBERS = 4  # Every message has one shape, so ranks that are out of step can tell, and say so.
_DOING = ("is stepping its engine", "is exchanging data", "has exited")
_STEP, _SHARE, _LEAVE = range(len(_DOING))


class SharedError(ValueError):
    """Raised on every rank at once. Its message names the rank at fault."""


class SingleRank:
    rank, size = 0, 1

    def all_max(self, *numbers: int) -> tuple[int, ...]:
        """The largest of each number over the ranks."""
        return numbers

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which JSON must be able to hold."""
        return [value]

    def abort(self, error: BaseException) -> None:
        """End the job, since the other ranks are waiting for this one. Alone, there is nothing to do."""

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """Wait for every rank at the end of the block; bad input on any is raised on all."""
        yield

    def check_same(self, what: str, settings: dict[str, Any]) -> None:
        first, *others = self.all_gather(settings)
        for rank, theirs in enumerate(others, 1):
            for name in first:
                if theirs[name] != first[name]:
                    raise SharedError(
                        f"rank {rank} has {what}: its {name} is {theirs[name]}, rank 0's is {first[name]}"
                    )


class Ranks(SingleRank):
    def __init__(self) -> None:
        self._group = group.world()
        self.rank, self.size, hosts = self._group.rank, self._group.size, self._group.hosts
        self._watchdog = Watchdog(speaks=hosts.index(hosts[self.rank]) == self.rank)
        sys.excepthook = self._on_uncaught
        atexit.register(self._leave)

    def all_max(self, *numbers: int) -> tuple[int, ...]:
        return tuple(map(max, zip(*self._gather(_STEP, *numbers), strict=True)))

    def all_gather(self, value: Any) -> list[Any]:
        data = b"" if value is None else json.dumps(value).encode()
        sizes = [size for (size,) in self._gather(_SHARE, len(data))]
        parts = self._group.gather_bytes(data, sizes) if any(sizes) else [b""] * self.size
        return [json.loads(part) if part else None for part in parts]

    def abort(self, error: BaseException) -> None:
        reason = " ".join(str(error).split()) or type(error).__name__
        self._watchdog.fail(reason if isinstance(error, SharedError) else f"rank {self.rank} failed: {reason}")

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            failure = error
        for rank, message in enumerate(self.all_gather(failure and str(failure))):
            if message is not None:
                raise SharedError(f"rank {rank}: {message}") from failure

    def _exchange(self, doing: int, *numbers: int) -> list[list[int]]:
        return self._group.gather_numbers([doing, *numbers, *[0] * (_NUMBERS - len(numbers))])

    def _gather(self, doing: int, *numbers: int) -> list[list[int]]:
        rows = self._exchange(doing, *numbers)
        for rank, (theirs, *_) in enumerate(rows):
            if theirs != doing:
                raise SharedError(
                    f"rank {rank} {_DOING[theirs]} while rank {self.rank} {_DOING[doing]}: all must make every call"
                )
        return [row[1 : 1 + len(numbers)] for row in rows]

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        traceback.print_exception(error)
        self.abort(error)

    def _leave(self) -> None:
        """Tell any rank that still expects this one, and stay until all are done: they may be using its memory."""
        self._watchdog.leaving = True
        try:
            while any(doing != _LEAVE for doing, *_ in self._exchange(_LEAVE)):
                pass
        except RuntimeError as error:
            self.abort(error)
        self._watchdog.over.set()


@functools.cache
def everyone() -> SingleRank:
    return Ranks() if jax.process_count() > 1 else SingleRank()


def ranks_of(mesh: jax.sharding.Mesh | None) -> SingleRank:
    return SingleRank() if mesh is None or mesh.size == 1 else everyone()
