"""Runs one rank's engine for the `Controller`, at the pace of that rank's group alone.

A group without work sleeps. All its ranks get equally many `Commands`, even empty ones, so that they wake together.
"""

import logging
import queue
import threading
import time
from contextlib import closing, suppress

from jax_moe.distributed import memory
from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import NewRequest, ServedAdapter, Update
from jax_moe.frontend.link import Link
from jax_moe.frontend.outbox import Outbox
from jax_moe.frontend.rank_messages import AdapterLoaded, Commands, LoadAdapter, RankStatus, Report, ToRank
from jax_moe.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 0.1  # At most, while it steps. They also show that it has not stalled.
_SECONDS_BETWEEN_MEASUREMENTS = 1.0  # Of the device's memory.
_PROBE = NewRequest(-1, [0], SamplingParams(max_tokens=1), seed=0)  # No request of the controller's has this id.


class Worker:
    def __init__(self, engine: Engine, link: Link) -> None:
        self._engine = engine
        self._link = link
        self._inbox: queue.SimpleQueue[Commands | Exception] = queue.SimpleQueue()
        self._outbox = Outbox(engine.ranks.size)
        self._adapters: dict[bytes, ServedAdapter] = {}  # By the controller's key.
        self._reading = threading.Lock()  # Of an adapter.
        self._taken = 0  # Commands.
        self._failure: str | None = None
        self._reported_at = 0.0
        self._measured_at = 0.0
        self._device_bytes = 0

    def run(self) -> None:
        """Return when the controller shuts down. An error ends the job."""
        # The controller speaks for every group, so it must never wait for this one's step to end.
        threading.Thread(target=self._listen, name="commands", daemon=True).start()
        with closing(self._link):
            try:
                while not (commands := self._sleep()).shutdown:
                    if commands.compile_for:
                        self._engine.compile_for(commands.compile_for, commands.shows_progress)
                    else:
                        self._apply(commands)
                        self._work()
            except Exception as error:
                self._engine.ranks.abort(error)
                raise

    def _listen(self) -> None:
        try:
            while True:
                message = self._link.receive(ToRank)
                if isinstance(message, LoadAdapter):
                    threading.Thread(target=self._load, args=(message,), name="adapter", daemon=True).start()
                    continue
                self._inbox.put(message)
                if message.shutdown:
                    return
        except Exception as error:
            self._engine.ranks.abort(error)
            self._inbox.put(error)

    def _load(self, load: LoadAdapter) -> None:
        answer = AdapterLoaded(load.key)
        try:
            with self._reading:
                self._adapters[load.key] = self._engine.read_adapter(load.path)
        except Exception as error:  # Whatever is wrong with the files, the server goes on.
            answer = AdapterLoaded(load.key, _one_line(error), isinstance(error, FileNotFoundError))
        with suppress(ConnectionError):  # `_listen` reports that.
            self._link.send(answer)

    def _sleep(self) -> Commands:
        self._report([], is_asleep=True)
        return self._take()

    def _take(self) -> Commands:
        commands = self._inbox.get()
        if isinstance(commands, Exception):
            raise commands
        self._taken += 1
        return commands

    def _apply(self, commands: Commands) -> None:
        for added in commands.added:
            for new in added.requests(self._adapters[added.adapter] if added.adapter else None):
                self._engine.submit(new)
                self._outbox.expect(new.request_id)
        for request_id in commands.aborted:
            self._engine.abort(request_id)
            self._outbox.forget(request_id)
        for key in commands.unloaded:
            self._adapters.pop(key, None)  # This rank may have failed to read it.

    def _work(self) -> None:
        while True:
            updates, is_idle = self._step()
            updates = self._outbox.due_after(updates)
            if updates or time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
                self._report(updates, is_asleep=False)
            else:
                self._link.flush(waits=False)

            if is_idle and self._group_has_taken_alike():
                return
            while not self._inbox.empty():
                self._apply(self._take())

    def _step(self) -> tuple[list[Update], bool]:
        """Return the step's updates, and whether the group is idle."""
        try:
            updates = self._engine.step()
        except Exception as error:  # Only a lone rank gets here, and its engine has dropped every request.
            logger.error("A step failed", exc_info=error)
            failed_before = self._failure is not None
            self._failure = f"a step failed: {_one_line(error)[-500:]}"
            if not failed_before:
                self._engine.submit(_PROBE)  # It shows whether the engine still works.
            return [Update(request_id, [], error=self._failure) for request_id in self._outbox.expected], failed_before

        if updates:
            self._failure = None
        return updates, self._engine.idle

    def _group_has_taken_alike(self) -> bool:
        """If not, commands that one rank has had already would wake only the others."""
        return all(taken == self._taken for (taken,) in self._engine.group.all_numbers(self._taken))

    def _report(self, updates: list[Update], is_asleep: bool) -> None:
        """The next step does not wait for a controller that is slow to read."""
        self._reported_at = time.monotonic()
        if self._reported_at - self._measured_at >= _SECONDS_BETWEEN_MEASUREMENTS:
            self._measured_at, self._device_bytes = self._reported_at, memory.bytes_in_use()

        status = RankStatus(self._engine.status, self._engine.lockstep.balance, self._device_bytes, self._failure)
        self._link.send(Report(status, updates, self._taken if is_asleep else None), waits=is_asleep)


def _one_line(error: Exception) -> str:
    """An error can name a file whose name is not UTF-8, which a message could not carry."""
    return " ".join(str(error).split()).encode(errors="backslashreplace").decode() or type(error).__name__
