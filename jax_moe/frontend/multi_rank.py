"""`jax-moe generate` on several ranks. Rank 0 has every prompt, and hands each to a rank.

Rank 0's own worker is a thread, so a group that is idle or slow holds up no other.
"""

import selectors
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jax_moe.distributed import sockets
from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import Status, Update
from jax_moe.engine.workload import Workload
from jax_moe.frontend.controller import Controller
from jax_moe.frontend.link import Link
from jax_moe.frontend.rank_messages import Commands, Report
from jax_moe.frontend.worker import Worker
from jax_moe.sampling_params import SamplingParams
from jax_moe.validation import ceil_div


class AllRanks:
    """Stands in for an `Engine`, with the engines of all ranks behind it."""

    def __init__(self, engine: Engine, connections: Sequence[socket.socket]) -> None:
        self._engine = engine  # This rank's own. Its worker steps it, so only what never changes may be read here.
        self._links = [Link(connection, f"rank {rank}") for rank, connection in enumerate(connections)]
        self._controller = Controller(engine.info, self._links)
        self._selector = selectors.DefaultSelector()
        for rank, link in enumerate(self._links):
            self._selector.register(link, selectors.EVENT_READ, rank)

        self.tokenizer = engine.tokenizer
        self.constraints = engine.constraints
        self.check = self._controller.check
        self.add = self._controller.add
        self.abort = self._controller.abort
        self.idle = True  # Whether the last step found every rank idle.
        self._wait_until_idle()

    @property
    def status(self) -> Status:
        return Status(*map(sum, zip(*(rank.engine for rank in self._controller.statuses), strict=True)))

    @property
    def wants_requests(self) -> bool:
        return min(self._controller.balancer.loads) < 2 * self._engine.limits.slots

    def step(self) -> list[Update]:
        """Send what has been added and aborted. Unless all ranks are idle, wait for a report."""
        try:
            self._controller.send()
            self.idle = self._controller.all_idle
            updates = []
            for key, _ in [] if self.idle else self._selector.select():
                rank = key.data
                updates += self._controller.take_report(rank, self._links[rank].receive(Report))
            return updates
        except Exception as error:  # A group might never wake together again.
            self._engine.ranks.abort(error)
            raise

    def workload(self, prompts: Sequence[tuple[int, SamplingParams]]) -> Workload:
        longest_first = sorted(prompts, key=lambda prompt: -prompt[0])
        return self._engine.workload(longest_first[: ceil_div(len(prompts), len(self._links))])

    def compile_for(self, workload: Workload, progress: bool) -> None:
        """Have every rank compile. All requests must have finished or been aborted."""
        self._wait_until_idle()
        self._controller.tell_all(Commands(compile_for=workload, shows_progress=progress))
        self._wait_until_idle()

    def shutdown(self) -> None:
        """Let the workers return. All requests must have finished or been aborted."""
        self._wait_until_idle()
        self._controller.tell_all(Commands(shutdown=True))
        self._selector.close()
        for link in self._links:
            link.close()

    def _wait_until_idle(self) -> None:
        while not self._controller.all_idle:
            self.step()


AnyEngine = Engine | AllRanks


@contextmanager
def controlling(engine: Engine) -> Iterator[AnyEngine]:
    """Yield an engine that takes the whole job's requests. Call this on rank 0, and `run_worker` on the others."""
    if engine.ranks.size == 1:
        yield engine
        return

    to_worker, to_controller = socket.socketpair()
    others = sockets.connect()
    worker = Worker(engine, Link(to_controller, "rank 0"))
    thread = threading.Thread(target=worker.run, name="worker", daemon=True)
    thread.start()

    all_ranks = AllRanks(engine, [to_worker, *others.values()])
    yield all_ranks
    all_ranks.shutdown()
    thread.join()


def run_worker(engine: Engine) -> None:
    """Run what rank 0 sends, until it leaves `controlling`."""
    Worker(engine, Link(sockets.connect()[0], "rank 0")).run()
