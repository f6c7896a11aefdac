"""Stand-ins for the rest of an expert group, so that one of its ranks can be timed on one GPU."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist

from bridge.exchange.base import Delivery
from bridge.exchange.channel import Channel
from bridge.interop.device import torch_device
from bridge.spec import NO_EXPERT, Routed

_MESSAGE_NUMBERS = 16
_GOODBYE = -1


class SuppliedRows:
    """Rank 0's side of an exchange in which nothing travels. The other ranks' tokens are already here."""

    capturable = True

    def __init__(self, ranks: int, others: Routed[np.ndarray], dtype: str) -> None:
        """`others` has rows enough for the largest step. Its ids count the whole group's experts."""
        self.ranks = ranks
        device = torch_device()
        self._others = Routed(
            x=torch.from_numpy(others.x).to(getattr(torch, dtype)).to(device),
            ids=torch.from_numpy(others.ids).to(device),
            gates=torch.from_numpy(others.gates).to(device),
        )

        # No kernel can be loaded during a capture.
        for count in (1, len(others.x) // (ranks - 1)):
            own = Routed(self._others.x[:count].clone(), self._others.ids[:count], self._others.gates[:count])
            self.combine(self.dispatch(own, experts=1, out=own.x), out=own.x)

    def dispatch(self, tokens: Routed[torch.Tensor], experts: int, out: torch.Tensor) -> Delivery:
        count = (self.ranks - 1) * len(tokens.x)
        x = torch.cat([tokens.x, self._others.x[:count]])
        ids = torch.cat([tokens.ids, self._others.ids[:count]])
        gates = torch.cat([tokens.gates, self._others.gates[:count]])
        return Delivery(Routed(x, ids.masked_fill_(ids >= experts, NO_EXPERT), gates), results=torch.empty_like(x))

    def combine(
        self, delivery: Delivery, out: torch.Tensor, per_pair: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        out.copy_(delivery.results[: len(out)])
        return None if per_pair is None else per_pair[: len(out)]


class Peers:
    """Processes that take part in each round of messages, and do nothing else."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def round(self, numbers: Sequence[int]) -> list[int]:
        """Returns rank 0's numbers."""
        padding = [0] * (_MESSAGE_NUMBERS - len(numbers))
        return self._channel.send_numbers([*numbers, *padding]).result()[0]


@contextmanager
def peers(ranks: int) -> Iterator[Peers]:
    """For rank 0 of that many, in a process that has no torch job of its own."""
    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder, ExitStack() as processes:
        store = f"{folder}/store"
        without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        for rank in range(1, ranks):
            command = [sys.executable, "-P", "-m", __name__, store, str(rank), str(ranks)]
            process = processes.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=without_gpus))
            processes.callback(process.kill)

        connected = _connect(store, 0, ranks)
        try:
            yield connected
            connected.round([_GOODBYE])
        finally:
            dist.destroy_process_group()


def _connect(store: str, rank: int, ranks: int) -> Peers:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    assert dist.group.WORLD is not None
    return Peers(Channel(dist.group.WORLD))


def _answer(store: str, rank: int, ranks: int) -> None:
    connected = _connect(store, rank, ranks)
    while connected.round([])[0] != _GOODBYE:
        pass
    signal.pause()  # Rank 0 ends this process. Leaving first could close a connection that another peer still reads.


if __name__ == "__main__":
    _answer(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
