"""Ends the whole job when one rank fails or dies, and says which. Its peers would otherwise wait for minutes.

Every rank keeps a connection to rank 0, on which nothing is sent but the error that ends the job.
"""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from bridge.exchange import rendezvous
from jax_moe.distributed import sockets

_GRACE_SECONDS = 1.0  # A peer's death can reach the caller as an error just before it reaches the watchdog.
_LEAVING_SECONDS = 10.0
_EXIT_SECONDS = 0.1
_COORDINATOR_EXIT_SECONDS = 0.5  # If rank 0 went first, the others would abort with JAX's message instead of ours.
_MAX_MESSAGE_BYTES = 4096
_STDERR = 2


class Watchdog:
    def __init__(self, prints_errors: bool) -> None:
        self._rank = rendezvous.rank()
        self._prints_errors = prints_errors  # One rank on each host does, so that an error shows there once.
        self._exits_expected = False
        self._stopped = threading.Event()
        self._ending = threading.Lock()

        self._peers = sockets.connect()
        for rank, connection in self._peers.items():
            threading.Thread(target=self._watch, args=(rank, connection), daemon=True).start()

    def expect_exits(self) -> None:
        """Let peers close their connections, since the job is ending. `stop` must follow soon after."""
        self._exits_expected = True

    def stop(self) -> None:
        self._stopped.set()

    def fail(self, message: str) -> NoReturn:
        time.sleep(_GRACE_SECONDS)
        self._end_job(message)

    def _watch(self, rank: int, connection: socket.socket) -> None:
        message = b""
        with suppress(OSError):
            message = connection.recv(_MAX_MESSAGE_BYTES)
        if message:
            self._end_job(message.decode(errors="replace"))

        job_is_over = self._exits_expected and self._stopped.wait(_LEAVING_SECONDS)
        if not job_is_over:
            self._end_job(f"rank {rank} died")

    def _end_job(self, message: str) -> NoReturn:
        self._ending.acquire()  # Never released: the first error stands.
        for connection in self._peers.values():
            with suppress(OSError):
                connection.sendall(message.encode()[:_MAX_MESSAGE_BYTES])

        if self._prints_errors:
            os.write(_STDERR, f"jax-moe: error: {message}\n".encode(errors="replace"))
        with suppress(OSError, ValueError):
            sys.stdout.flush()

        time.sleep(_COORDINATOR_EXIT_SECONDS if self._rank == 0 else _EXIT_SECONDS)
        os._exit(1)  # A normal exit would wait for the rank that is gone.
