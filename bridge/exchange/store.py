"""The key-value store through which `torch.distributed` connects its processes."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from bridge.exchange import rendezvous


def open_store(address: rendezvous.Address) -> dist.Store:
    """Every process calls this. The ranks of one host do without `TCPStore`, which asks DNS even about loopback."""
    descriptor = _shared_memory_file()
    if descriptor is not None:
        return dist.FileStore(f"/proc/self/fd/{descriptor}", rendezvous.ranks())

    # Rank 0 opens the store's socket itself: given only a port, the store would listen on every interface.
    is_master = rendezvous.rank() == 0
    listener = address.listen() if is_master else None
    own_endpoint = listener.getsockname()[:2] if listener else ()
    host, port = rendezvous.share("store", own_endpoint)[0]

    descriptor = listener.detach() if listener else None
    return dist.TCPStore(host, port, rendezvous.ranks(), is_master, master_listen_fd=descriptor)


def _shared_memory_file() -> int | None:
    """A descriptor of a file in rank 0's memory, if every rank can open it. Even a kill leaves nothing of it."""
    descriptor = None
    offer = None
    if rendezvous.rank() == 0 and hasattr(os, "memfd_create"):
        name = f"jax-moe-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name]

    offer = rendezvous.share("store-file", offer)[0]
    if offer is not None and rendezvous.rank() > 0:
        path, name = offer
        with suppress(OSError):
            if name in str(Path(path).readlink()):  # On another host, the same path is another file, or none.
                descriptor = os.open(path, os.O_RDWR)

    if all(rendezvous.share("has-store-file", descriptor is not None)):
        return descriptor
    if descriptor is not None:
        os.close(descriptor)
    return None
