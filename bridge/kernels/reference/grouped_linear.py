"""One projection of the experts in plain PyTorch, forward and backward. Each row is multiplied by its own expert."""

import torch

from bridge.kernels.mxfp4.unpacking import unpack
from bridge.kernels.reference.by_expert import ByExpert
from bridge.spec import LowRank, Projection, Routed


class GroupedLinear:
    """`rows @ matrix + (rows @ a) @ b + bias`. A name that starts with `d_` is the gradient of what follows."""

    def __init__(
        self, projection: Projection[torch.Tensor], inputs: int, tokens: Routed[torch.Tensor], order: ByExpert
    ) -> None:
        self._projection = projection
        self._order = order
        self._dtype = tokens.x.dtype
        self._inputs = inputs
        self._outputs = projection.bias.shape[1]
        self._mask = None if tokens.adapter_mask is None else tokens.adapter_mask[order.tokens].bool()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The products are in the tokens' dtype, and their sum is in float32."""
        order = self._order
        rows = rows.to(self._dtype)
        out = order.multiply(rows, self._matrix_of, self._outputs) + self._projection.bias[order.ids]

        if adapter := self._projection.adapter:
            out += self._multiply(self._narrow(rows, adapter.a), adapter.b)
        return out

    def to_rows(self, d_out: torch.Tensor) -> torch.Tensor:
        d_out = d_out.to(self._dtype)
        d_rows = self._order.multiply(d_out, lambda expert: self._matrix_of(expert).T, self._inputs)

        if adapter := self._projection.adapter:
            return d_rows.float() + self._multiply(self._narrow(d_out, adapter.b.mT), adapter.a.mT)
        return d_rows

    def to_weights(self, d_projection: Projection[torch.Tensor], rows: torch.Tensor, d_out: torch.Tensor) -> None:
        """Write `d_projection`. A packed matrix is not trained, and has None there."""
        d_projection.bias.zero_()
        d_projection.bias.index_add_(0, self._order.ids, d_out)
        if d_projection.weight is not None:
            self._outer_products(d_projection.weight, rows, d_out)

    def to_adapter(self, d_adapter: LowRank[torch.Tensor], rows: torch.Tensor, d_out: torch.Tensor) -> None:
        """Write `d_adapter`."""
        adapter = self._projection.adapter
        assert adapter is not None
        self._outer_products(d_adapter.a, rows, self._narrow(d_out, adapter.b.mT))
        self._outer_products(d_adapter.b, self._narrow(rows, adapter.a), d_out)

    def _matrix_of(self, expert: int) -> torch.Tensor:
        """[inputs, outputs]"""
        weight, scales, _, _ = self._projection
        return weight[expert] if scales is None else unpack(weight[expert], scales[expert], self._dtype).T

    def _narrow(self, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        """To [rows, rank], with zeros where a row's token does not use the adapter."""
        narrow = self._multiply(rows.to(self._dtype), matrices)
        return narrow if self._mask is None else torch.where(self._mask, narrow, 0)

    def _multiply(self, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        return self._order.multiply(rows, matrices.__getitem__, matrices.shape[2])

    def _outer_products(self, out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        out.zero_()
        for expert, own_left, own_right in self._order.split(left.to(out.dtype), right.to(out.dtype)):
            torch.mm(own_left.T, own_right, out=out[expert])
