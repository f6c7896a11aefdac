"""Ends the whole job when one rank fails or dies, and says which. Its peers would otherwise wait for minutes.

Every rank keeps a connection to rank 0, on which nothing is sent but the error that ends the job.
"""

import os
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from bridge.exchange import rendezvous

_JOIN_SECONDS = 300
_GRACE_SECONDS = 1.0  # A peer's death can reach the caller as an error just before it reaches the watchdog.
_LEAVING_SECONDS = 10.0
_EXIT_SECONDS = 0.1
_COORDINATOR_EXIT_SECONDS = 0.5  # If rank 0 went first, the others would abort with JAX's message instead of ours.
_MAX_MESSAGE_BYTES = 4096
_RANK_DIGITS = 8
_STDERR = 2


class Watchdog:
    def __init__(self, prints_errors: bool) -> None:
        """One rank on each host `prints_errors`, so that an error shows there once."""
        self._rank = rendezvous.rank()
        self._prints_errors = prints_errors
        self._exits_expected = False
        self._stopped = threading.Event()
        self._ending = threading.Lock()

        address = rendezvous.own_address()
        self._peers = _accept_ranks(address) if self._rank == 0 else {0: _connect_to_rank_0()}
        for rank, connection in self._peers.items():
            threading.Thread(target=self._watch, args=(rank, connection), daemon=True).start()

    def expect_exits(self) -> None:
        """From now on, a peer may close its connection because the job is over. `stop` must follow soon after."""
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


def _accept_ranks(address: rendezvous.Address) -> dict[int, socket.socket]:
    """On rank 0. A rank greets it with the job's token, and then its own number."""
    token = secrets.token_hex(16)
    peers: dict[int, socket.socket] = {}

    with address.listen() as listener:
        host, port = listener.getsockname()[:2]
        rendezvous.share("watchdog", [host, port, token])
        listener.settimeout(_JOIN_SECONDS)

        while len(peers) < rendezvous.ranks() - 1:
            connection, _ = listener.accept()
            greeting = connection.recv(len(token) + _RANK_DIGITS, socket.MSG_WAITALL)
            if greeting.startswith(token.encode()):
                rank = int(greeting[len(token) :])
                peers[rank] = connection
    return peers


def _connect_to_rank_0() -> socket.socket:
    host, port, token = rendezvous.share("watchdog", None)[0]
    connection = socket.create_connection((host, port))
    connection.sendall(f"{token}{rendezvous.rank():0{_RANK_DIGITS}}".encode())
    return connection
