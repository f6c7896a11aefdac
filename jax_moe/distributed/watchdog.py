"""Ends the whole job when one rank fails or dies, and says which. Its peers would otherwise wait for minutes.

Every rank keeps a connection to rank 0, on which nothing is sent but a last word.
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
_MAX_WORD = 4096


class Watchdog:
    def __init__(self, speaks: bool) -> None:
        """One rank on each host `speaks`, so that the verdict is printed there once."""
        self.leaving = False  # Once set, a peer may close its connection because the job is over.
        self.over = threading.Event()
        self._rank, self._speaks = rendezvous.rank(), speaks
        self._verdict = threading.Lock()
        self._peers = self._connect()
        for rank, connection in self._peers.items():
            threading.Thread(target=self._watch, args=(rank, connection), daemon=True).start()

    def _connect(self) -> dict[int, socket.socket]:
        address = rendezvous.own_address()
        if self._rank:
            host, port, token = rendezvous.share("watchdog", None)[0]
            connection = socket.create_connection((host, port))
            connection.sendall(f"{token}{self._rank:08}".encode())
            return {0: connection}
        peers: dict[int, socket.socket] = {}
        with address.listen() as listener:
            token = secrets.token_hex(16)
            rendezvous.share("watchdog", [*listener.getsockname()[:2], token])
            listener.settimeout(_JOIN_SECONDS)
            while len(peers) < rendezvous.ranks() - 1:
                connection, _ = listener.accept()
                hello = connection.recv(len(token) + 8, socket.MSG_WAITALL)
                if hello.startswith(token.encode()):
                    peers[int(hello[len(token) :])] = connection
        return peers

    def _watch(self, rank: int, connection: socket.socket) -> None:
        word = b""
        with suppress(OSError):
            word = connection.recv(_MAX_WORD)
        if word or not (self.leaving and self.over.wait(_LEAVING_SECONDS)):
            self._end(word.decode(errors="replace") or f"rank {rank} died")

    def fail(self, message: str) -> NoReturn:
        time.sleep(_GRACE_SECONDS)
        self._end(message)

    def _end(self, message: str) -> NoReturn:
        self._verdict.acquire()  # Never released: the first verdict stands.
        for connection in self._peers.values():
            with suppress(OSError):
                connection.sendall(message.encode()[:_MAX_WORD])
        if self._speaks:
            os.write(2, f"jax-moe: error: {message}\n".encode(errors="replace"))
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        # Rank 0 is JAX's coordinator: if it went first, the others would abort with JAX's message instead.
        time.sleep(0.5 if self._rank == 0 else 0.1)
        os._exit(1)  # A normal exit would wait for the rank that is gone.
