"""The engine on a thread of its own, and the only traffic between that thread and the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_moe.engine.engine import Engine
from jax_moe.engine.request import Request
from jax_moe.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

# Each delivery takes the GIL from the engine, so between a stream's first token and its last they are spaced out.
_SECONDS_BETWEEN = 0.01
_SECONDS_PER_STREAM = 0.0004


@dataclass(eq=False)
class Submission:
    """One completion. The event loop may read what `News` has announced of its request, which only grows."""

    prompt: Sequence[int]
    params: SamplingParams
    choice: int
    inbox: "asyncio.Queue[News]"
    request: Request | None = None


class News(NamedTuple):
    submission: Submission
    tokens: int  # New tokens so far.
    finish_reason: str | None
    error: str | None = None


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.status = engine.status
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._orders: queue.SimpleQueue[tuple[bool, Sequence[Submission]] | None] = queue.SimpleQueue()
        self._tickets: dict[Request, Submission] = {}
        self._unsent: dict[Request, None] = {}
        self._sent_at = 0.0
        self._stepping_since: float | None = None
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, submissions: Sequence[Submission]) -> None:
        self._orders.put((True, submissions))

    def abort(self, submissions: Sequence[Submission]) -> None:
        """Harmless for those that have finished."""
        self._orders.put((False, submissions))

    def stop(self) -> None:
        """Returns once the engine is idle."""
        self._orders.put(None)
        self._thread.join()

    def health_error(self, stall_seconds: float) -> str | None:
        since = self._stepping_since
        if not self._thread.is_alive():
            return "the engine has stopped"
        if since is not None and time.monotonic() - since > stall_seconds:
            return f"the engine has been in one step for {time.monotonic() - since:.0f} s"
        return self._failure

    def _run(self) -> None:
        idle, stopping = True, False
        while not (idle and stopping):
            while idle or not self._orders.empty():
                order, idle = self._orders.get(), False
                if order is None:
                    stopping = True
                else:
                    self._apply(*order)
            idle = self._step()

    def _apply(self, start: bool, submissions: Sequence[Submission]) -> None:
        for submission in submissions:
            if start:
                submission.request = self._engine.add(submission.prompt, submission.params, submission.choice)
                self._tickets[submission.request] = submission
            elif submission.request and self._tickets.pop(submission.request, None):
                self._unsent.pop(submission.request, None)
                self._engine.finish(submission.request, "abort")

    def _step(self) -> bool:
        """Returns whether the engine is idle."""
        self._stepping_since = time.monotonic()
        try:
            advanced = self._engine.step()
        except Exception as error:
            return self._fail(error)
        finally:
            self._stepping_since, self.status = None, self._engine.status
        if advanced:
            self._failure = None
            self._announce([request for request in advanced if request in self._tickets])
        return advanced is None

    def _fail(self, error: Exception) -> bool:
        """The engine has dropped every request. One of our own then shows whether it still works."""
        logger.error("A step failed", exc_info=error)
        again, self._failure = self._failure is not None, f"a step failed: {' '.join(str(error).split())[-500:]}"
        self._send([News(submission, 0, None, self._failure) for submission in self._tickets.values()])
        self._tickets.clear()
        self._unsent.clear()
        if not again:
            self._engine.add([0], SamplingParams(max_tokens=1))
        return again

    def _announce(self, advanced: list[Request]) -> None:
        self._unsent.update(dict.fromkeys(advanced))
        if time.monotonic() - self._sent_at >= max(_SECONDS_BETWEEN, _SECONDS_PER_STREAM * len(self._unsent)):
            due, self._sent_at = list(self._unsent), time.monotonic()
        else:
            due = [each for each in advanced if each.finish_reason or len(each.tokens) == each.prompt_length + 1]
        news = []
        for request in dict.fromkeys(due):
            del self._unsent[request]
            submission = self._tickets.pop(request) if request.finish_reason else self._tickets[request]
            news.append(News(submission, len(request.tokens) - request.prompt_length, request.finish_reason))
        self._send(news)

    def _send(self, news: list[News]) -> None:
        def deliver() -> None:
            for each in news:
                each.submission.inbox.put_nowait(each)

        if news:
            self._loop.call_soon_threadsafe(deliver)
