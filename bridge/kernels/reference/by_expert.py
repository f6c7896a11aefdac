"""Pairs sorted by expert on the host, for plain PyTorch to work through one expert at a time."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch

from bridge.spec import NO_EXPERT


class ByExpert:
    """The pairs that have an expert, sorted by it. Each is one *row* of the tensors that the methods take."""

    def __init__(self, ids: torch.Tensor, experts: int) -> None:
        """`ids` is [tokens, top_k]."""
        top_k = ids.shape[1]
        sorted_ids, pairs = ids.flatten().sort(stable=True)
        has_expert = sorted_ids != NO_EXPERT

        self.ids = sorted_ids[has_expert]  # [rows]
        self.pairs = pairs[has_expert]  # [rows]
        self.tokens = self.pairs // top_k  # [rows]
        self._counts = Counter(self.ids.tolist())

        for expert in self._counts:
            if not 0 <= expert < experts:
                raise ValueError(f"expert id {expert} is neither -1 nor one of the {experts} experts")

    def split(self, left: torch.Tensor, right: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each expert that has rows, with its rows of `left` and of `right`."""
        sizes = list(self._counts.values())
        return zip(self._counts, left.split(sizes), right.split(sizes), strict=True)

    def multiply(self, rows: torch.Tensor, matrix_of: Callable[[int], torch.Tensor], outputs: int) -> torch.Tensor:
        """Each of `rows` [rows, inputs] times its expert's matrix [inputs, outputs]."""
        out = rows.new_empty((len(rows), outputs))
        for expert, own_rows, own_out in self.split(rows, out):
            torch.mm(own_rows, matrix_of(expert), out=own_out)
        return out

    def sum_into(self, out: torch.Tensor, rows: torch.Tensor) -> None:
        """Write each token's sum of its `rows` to `out` [tokens, width]. They are added in float32."""
        total = rows.new_zeros(out.shape, dtype=torch.float32)
        total.index_add_(0, self.tokens, rows.float())
        out.copy_(total)
