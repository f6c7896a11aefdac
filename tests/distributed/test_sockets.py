import socket
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from bridge.exchange import rendezvous
from jax_moe.distributed import sockets


@pytest.fixture
def rank_0(monkeypatch):
    """Rank 0 of three, waiting for the others: its result, its address and its token."""
    shared = Future()
    monkeypatch.setattr(rendezvous, "ranks", lambda: 3)
    monkeypatch.setattr(rendezvous, "share", lambda key, value: shared.set_result(value))
    monkeypatch.setattr(sockets, "_GREETING_SECONDS", 0.2)
    monkeypatch.setattr(sockets, "_JOIN_SECONDS", 2)
    with ThreadPoolExecutor() as pool:
        peers = pool.submit(sockets._accept_ranks, "key", rendezvous.Address(socket.AF_INET, "127.0.0.1"))
        *address, token = shared.result(10)
        yield peers, tuple(address), token


def test_a_silent_connection_does_not_hold_up_the_ranks(rank_0):
    peers, address, token = rank_0
    with (
        socket.create_connection(address) as silent,
        socket.create_connection(address) as first,
        socket.create_connection(address) as second,
    ):
        first.sendall(f"{token}00000001one".encode())
        second.sendall(f"{token}00000002two".encode())
        assert {rank: each.recv(3) for rank, each in peers.result(10).items()} == {1: b"one", 2: b"two"}
        assert silent.recv(1) == b""


def test_a_rank_that_never_connects_is_named(rank_0):
    peers, address, token = rank_0
    with socket.create_connection(address) as first, pytest.raises(OSError, match="rank 2 has not reached"):
        first.sendall(f"{token}00000001".encode())
        peers.result(10)
