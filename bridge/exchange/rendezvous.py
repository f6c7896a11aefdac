"""How the processes of a `jax.distributed` job find each other. Only this file uses JAX's private client for that."""

import functools
import ipaddress
import json
import socket
from typing import Any, NamedTuple, TypeAlias

import psutil
from jax._src.distributed import global_state

_TIMEOUT_MS = 300_000

Json: TypeAlias = Any


def rank() -> int:
    """As `jax.process_index`, which would start the backend."""
    return global_state.process_id


def ranks() -> int:
    return global_state.num_processes


def share(key: str, value: Json) -> list[Json]:
    """Every process's value, through JAX's coordinator. Each key can be used once."""
    client = global_state.client
    assert client is not None
    client.key_value_set(f"jax-moe/{key}/{rank()}", json.dumps(value))

    texts = [client.blocking_key_value_get(f"jax-moe/{key}/{sender}", _TIMEOUT_MS) for sender in range(ranks())]
    return [json.loads(text) for text in texts]


class Address(NamedTuple):
    family: socket.AddressFamily
    host: str

    @property
    def interface(self) -> str | None:
        """The name of the network interface that has this address."""
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address.partition("%")[0] == self.host for address in addresses):
                return name
        return None

    def listen(self) -> socket.socket:
        """On a free port."""
        return socket.create_server((self.host, 0), family=self.family, backlog=ranks())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def route_to(host: str) -> tuple[Address, str]:
    """This machine's address on the way to `host`, and `host`'s own."""
    candidates = socket.getaddrinfo(host.strip("[]"), port=1, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(candidates)  # IPv4 first, and the same choice on every rank.
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing.
        return Address(family, probe.getsockname()[0]), str(target[0])


@functools.cache
def own_address() -> Address:
    """Where the other ranks can reach this one: the interface that leads to the coordinator."""
    coordinator_host = str(global_state.coordinator_address).rpartition(":")[0]
    address, coordinator = route_to(coordinator_host)

    # Many hosts resolve their own name to loopback, so the coordinator's host asks what the others resolved.
    remote = [each for each in share("coordinator", coordinator) if not is_loopback(each)]
    if remote and is_loopback(address.host):
        address, _ = route_to(remote[0])
    return address
