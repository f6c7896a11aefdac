"""TCP connections between rank 0 and each other rank. Unlike a collective, they never wait for a third rank."""

import itertools
import secrets
import socket

from bridge.exchange import rendezvous

_JOIN_SECONDS = 300
_GREETING_SECONDS = 5  # A port scanner may connect and say nothing.
_RANK_DIGITS = 8

_calls = itertools.count()


def connect() -> dict[int, socket.socket]:
    """Return this rank's connections, by their peers' ranks in order. Every rank must call this at the same point."""
    key = f"sockets-{next(_calls)}"
    address = rendezvous.own_address()
    peers = _accept_ranks(key, address) if rendezvous.rank() == 0 else {0: _connect_to_rank_0(key)}
    for connection in peers.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return dict(sorted(peers.items()))


def _accept_ranks(key: str, address: rendezvous.Address) -> dict[int, socket.socket]:
    """Accept the other ranks on rank 0. Each greets it with the job's secret token, and then its own number."""
    token = secrets.token_hex(16)
    peers: dict[int, socket.socket] = {}

    with address.listen() as listener:
        host, port = listener.getsockname()[:2]
        rendezvous.share(key, [host, port, token])
        listener.settimeout(_JOIN_SECONDS)

        while len(peers) < rendezvous.ranks() - 1:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                missing = min(set(range(1, rendezvous.ranks())) - peers.keys())
                raise OSError(f"rank {missing} has not reached {host}, port {port}, in {_JOIN_SECONDS} s") from None

            greeting = _read_greeting(connection, len(token) + _RANK_DIGITS)
            if greeting.startswith(token.encode()):
                peers[int(greeting[len(token) :])] = connection
            else:
                connection.close()
    return peers


def _read_greeting(connection: socket.socket, size: int) -> bytes:
    connection.settimeout(_GREETING_SECONDS)
    try:
        with connection.makefile("rb", buffering=1) as stream:  # With a larger buffer, it would read on.
            return stream.read(size)
    except OSError:
        return b""
    finally:
        connection.settimeout(None)


def _connect_to_rank_0(key: str) -> socket.socket:
    host, port, token = rendezvous.share(key, None)[0]
    connection = socket.create_connection((host, port))
    connection.sendall(f"{token}{rendezvous.rank():0{_RANK_DIGITS}}".encode())
    return connection
