"""Connections between rank 0 and each other rank, on which neither waits for any third."""

import itertools
import json
import secrets
import socket
from multiprocessing.connection import Connection

from bridge.exchange import rendezvous
from jax_moe.textfile import JsonValue

_JOIN_SECONDS = 300
_RANK_DIGITS = 8

_calls = itertools.count()


def connect() -> dict[int, socket.socket]:
    """By the rank at the other end. Every rank must call this at the same point."""
    key = f"links-{next(_calls)}"
    address = rendezvous.own_address()
    return _accept_ranks(key, address) if rendezvous.rank() == 0 else {0: _connect_to_rank_0(key)}


def _accept_ranks(key: str, address: rendezvous.Address) -> dict[int, socket.socket]:
    """On rank 0. A rank greets it with the job's token, and then its own number."""
    token = secrets.token_hex(16)
    peers: dict[int, socket.socket] = {}

    with address.listen() as listener:
        host, port = listener.getsockname()[:2]
        rendezvous.share(key, [host, port, token])
        listener.settimeout(_JOIN_SECONDS)

        while len(peers) < rendezvous.ranks() - 1:
            connection, _ = listener.accept()
            greeting = connection.recv(len(token) + _RANK_DIGITS, socket.MSG_WAITALL)
            if greeting.startswith(token.encode()):
                rank = int(greeting[len(token) :])
                peers[rank] = connection
    return peers


def _connect_to_rank_0(key: str) -> socket.socket:
    host, port, token = rendezvous.share(key, None)[0]
    connection = socket.create_connection((host, port))
    connection.sendall(f"{token}{rendezvous.rank():0{_RANK_DIGITS}}".encode())
    return connection


class Link:
    """Whole JSON messages over a socket, which it takes over. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = Connection(connection.detach())

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, value: JsonValue) -> None:
        self._connection.send_bytes(json.dumps(value).encode())

    def receive(self) -> JsonValue:
        try:
            return json.loads(self._connection.recv_bytes())
        except EOFError:
            raise ConnectionError("another rank has closed its connection") from None
