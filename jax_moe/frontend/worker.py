"""Runs one rank's engine for the `Controller`, at the pace of that rank's group alone.

An idle group waits for `Commands`. All its ranks get equally many, even empty ones, so that they start together.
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

_SECONDS_BETWEEN_REPORTS = 0.1  # At most, while it steps: reports also show that the rank has not stalled.
_SECONDS_BETWEEN_MEASUREMENTS = 1.0  # Of the device's memory.
_PROBE = NewRequest(-1, [0], SamplingParams(max_tokens=1), seed=0)  # No request of the controller's has this id.


class Worker:
    def __init__(self, engine: Engine, link: Link) -> None:
        self._engine = engine
        self._link = link
        self._inbox: queue.SimpleQueue[Commands | Exception] = queue.SimpleQueue()
        self._outbox = Outbox(engine.ranks.size)
        self._adapters: dict[bytes, ServedAdapter] = {}  # By the controller's key.
        self._reading_adapter = threading.Lock()
        self._commands_taken = 0
        self._failure: str | None = None
        self._reported_at = 0.0
        self._measured_at = 0.0
        self._device_bytes = 0

    def run(self) -> None:
        """Obey the controller until it shuts down. An error ends the job."""
        # A thread reads the link, since the controller serves every group and must never wait for this one's step.
        threading.Thread(target=self._listen, name="commands", daemon=True).start()
        with closing(self._link):
            try:
                while not (commands := self._wait_for_commands()).shutdown:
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
            with self._reading_adapter:
                self._adapters[load.key] = self._engine.read_adapter(load.path)
        except Exception as error:  # Whatever is wrong with the files, the server goes on.
            answer = AdapterLoaded(load.key, _one_line(error), isinstance(error, FileNotFoundError))
        with suppress(ConnectionError):  # `_listen` reports that.
            self._link.send(answer)

    def _wait_for_commands(self) -> Commands:
        self._report([], is_idle=True)
        return self._take()

    def _take(self) -> Commands:
        commands = self._inbox.get()
        if isinstance(commands, Exception):
            raise commands
        self._commands_taken += 1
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
        """Take steps until the whole group is idle."""
        while True:
            updates, is_idle = self._step()
            updates = self._outbox.due_after(updates)
            if updates or time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
                self._report(updates, is_idle=False)
            else:
                self._link.flush(waits=False)

            if is_idle and self._group_took_same_commands():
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

    def _group_took_same_commands(self) -> bool:
        """Return whether all ranks have taken equally many commands. If not, the next would start only some of them."""
        return len({taken for (taken,) in self._engine.group.all_numbers(self._commands_taken)}) == 1

    def _report(self, updates: list[Update], is_idle: bool) -> None:
        """Send the updates and the rank's status. A busy rank does not wait for a controller that is slow to read."""
        self._reported_at = time.monotonic()
        if self._reported_at - self._measured_at >= _SECONDS_BETWEEN_MEASUREMENTS:
            self._measured_at, self._device_bytes = self._reported_at, memory.bytes_in_use()

        status = RankStatus(self._engine.status, self._engine.lockstep.balance, self._device_bytes, self._failure)
        self._link.send(Report(status, updates, self._commands_taken if is_idle else None), waits=is_idle)


def _one_line(error: Exception) -> str:
    """Return the error as one line of valid UTF-8. It may name a file whose name is not, which no link can carry."""
    return " ".join(str(error).split()).encode(errors="backslashreplace").decode() or type(error).__name__
