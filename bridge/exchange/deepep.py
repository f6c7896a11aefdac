"""The exchange over DeepEP's high-throughput kernels. Only this file imports `deep_ep`.

Inside a node, `num_worst_tokens` keeps every count on the device, so the calls can be captured. Across nodes dispatch
takes it too, but combine reads the length of its input as the end of the last channel, and would send the unused rows
to a peer that does not expect them. So there the count is read on the host, and nothing is captured.
"""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from bridge.exchange.base import Delivery
from bridge.spec import Routed

_NODE = 8
_RANK_COUNTS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # Those for which DeepEP has a config.
_MAX_EXPERTS = 128  # For each rank.
_MAX_EXPERTS_ACROSS_NODES = 64  # One of 512 threads counts each of a node's experts.
_MAX_TOP_K = 32
_MAX_TARGET_NODES = 8  # For one token.
_MAX_HIDDEN = 7936  # A row and its routing must fit 16 KiB of shared memory.


def unsupported_reason(hosts: Sequence[str], experts: int, hidden: int, dtype: str) -> str | None:
    """Why DeepEP cannot serve ranks on these hosts that have `experts` experts each, or None if it can."""
    nodes = [set(hosts[first : first + _NODE]) for first in range(0, len(hosts), _NODE)]
    if len(hosts) not in _RANK_COUNTS:
        return f"DeepEP does not take {len(hosts)} ranks, only {', '.join(map(str, _RANK_COUNTS))}"
    if any(len(node) > 1 for node in nodes):
        return f"DeepEP needs one host, or {_NODE} consecutive ranks on each"
    if dtype != "bfloat16":
        return f"DeepEP moves bfloat16, not {dtype}"
    most = _MAX_EXPERTS if len(nodes) == 1 else _MAX_EXPERTS_ACROSS_NODES
    if experts > most or hidden > _MAX_HIDDEN:
        return f"DeepEP takes up to {most} experts on a rank and a hidden size of {_MAX_HIDDEN}"
    return None


def library() -> Any:
    try:
        deep_ep = importlib.import_module("deep_ep")
        if not hasattr(deep_ep, "topk_idx_t"):
            raise ImportError("this one is too old")
    except ImportError as error:
        raise ImportError(
            f"the deepep exchange needs DeepEP ({error}): install commit 567632d of github.com/deepseek-ai/DeepEP, "
            "or choose the all_to_all exchange"
        ) from error
    return deep_ep


class DeepEP:
    """DeepEP's own buffers are queues, whose size depends on the hidden size and not on the number of tokens."""

    def __init__(self, group: Any, device: torch.device, hidden: int, across_nodes: bool) -> None:
        deep_ep, self.ranks = library(), group.size()
        self.capturable = not across_nodes
        self._id_dtype = deep_ep.topk_idx_t
        # Across nodes, combine moves 32 lanes of 16 bytes at a time; inside one, dispatch halves a row.
        self._hidden = hidden + -hidden % (256 if across_nodes else 16)

        configs = deep_ep.Buffer.get_dispatch_config(self.ranks), deep_ep.Buffer.get_combine_config(self.ranks)
        sizes = 2 * self._hidden, self.ranks
        nvlink = max(config.get_nvl_buffer_size_hint(*sizes) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(*sizes) for config in configs) if self.ranks > _NODE else 0
        with torch.cuda.device(device):
            self._buffer = deep_ep.Buffer(group, nvlink, rdma)
            # Never destroyed: its destructor waits for every peer, so a dead one would hang this process's exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._buffer))
            x = torch.zeros((1, hidden), dtype=torch.bfloat16, device=device)
            nowhere = Routed(x, x.new_full((1, 1), -1, dtype=torch.int32), x.new_zeros((1, 1), dtype=torch.float32))
            self.combine(self.dispatch(nowhere, 1, x), x)  # Loads the kernels before any capture.
            torch.cuda.synchronize()

    def _widened(self, rows: torch.Tensor) -> torch.Tensor:
        return pad(rows, (0, self._hidden - rows.shape[1])) if self._hidden > rows.shape[1] else rows

    def dispatch(self, tokens: Routed, experts: int, out: torch.Tensor) -> Delivery:
        most = _MAX_TOP_K if self.ranks <= _MAX_TARGET_NODES * _NODE else _MAX_TARGET_NODES
        if tokens.ids.shape[1] > most:  # DeepEP would trap the CUDA context.
            raise ValueError(f"DeepEP takes a top_k of up to {most} on {self.ranks} ranks, not {tokens.ids.shape[1]}")
        ids, worst = tokens.ids.to(self._id_dtype), self.ranks * len(tokens.x)
        per_rank, per_node, per_expert, in_rank, _ = self._buffer.get_dispatch_layout(ids, experts * self.ranks)
        x, ids, gates, _, handle, _ = self._buffer.dispatch(
            self._widened(tokens.x),
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            num_tokens_per_expert=per_expert,
            is_token_in_rank=in_rank,
            topk_idx=ids,
            topk_weights=tokens.gates,
            num_worst_tokens=worst if self.capturable else 0,
        )
        received, x, ids = len(x), x[:, : out.shape[1]].contiguous(), ids.int()
        if received < worst:
            unused = 0, 0, 0, worst - received
            x, ids, gates = pad(x, unused), pad(ids, unused, value=-1), pad(gates, unused)
        return Delivery(Routed(x, ids, gates), torch.empty_like(x), (handle, received))

    def combine(self, delivery: Delivery, out: torch.Tensor, slots: torch.Tensor | None = None) -> torch.Tensor | None:
        handle, received = delivery.handle
        slots = None if slots is None else slots[:received]
        total, slots, _ = self._buffer.combine(self._widened(delivery.results[:received]), handle, slots)
        out.copy_(total[:, : out.shape[1]])
        return slots
