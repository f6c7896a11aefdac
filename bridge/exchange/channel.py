"""Small messages between ranks, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist


class Round(NamedTuple):
    """Messages that are on their way."""

    work: dist.Work
    rows: torch.Tensor  # [ranks, length]

    @property
    def is_done(self) -> bool:
        return self.work.is_completed()

    def result(self) -> list[list[int]]:
        self.work.wait()
        return self.rows.tolist()


class Channel:
    """Every member must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def send_numbers(self, numbers: Sequence[int]) -> Round:
        """Its result has every member's numbers. All must give equally many."""
        return self._send(torch.tensor(numbers, dtype=torch.int64))

    def gather_bytes(self, data: bytes, sizes: Sequence[int]) -> list[bytes]:
        """Every member's `data`, given all their sizes."""
        padded = bytearray(data.ljust(max(sizes)))
        work, rows = self._send(torch.frombuffer(padded, dtype=torch.uint8))
        work.wait()
        return [row[:size].tobytes() for row, size in zip(rows.numpy(), sizes, strict=True)]

    def _send(self, own: torch.Tensor) -> Round:
        size = self._group.size()
        rows = own.new_empty((size, len(own)))
        # One round of messages, where gloo's all-gather takes one for each rank.
        work = dist.all_to_all_single(rows, own.repeat(size, 1), group=self._group, async_op=True)
        return Round(work, rows)
