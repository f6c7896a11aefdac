"""What a kernel is told about one MoE call: its static shapes and options, and its weights."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np
import torch

# "mxfp4" is the checkpoint's order of bytes; "ogs" is the same values, swizzled for this GPU's `matmul_ogs`.
Layout = Literal["dense", "mxfp4", "ogs"]
MXFP4_GROUP = 32  # Values that share a scale.


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    tokens: int  # The rows that this rank may receive.
    top_k: int
    experts: int  # On this rank.
    ranks: int
    hidden: int
    intermediate: int
    dtype: np.dtype
    layout: Layout
    alpha: float
    limit: float | None


class Projection(NamedTuple):
    """One matrix of every expert. The fields are JAX arrays outside the custom call, and tensors inside it."""

    weight: Any
    scales: Any  # None for dense weights.
    bias: Any


class Routed(NamedTuple):
    """Tokens and where they go."""

    x: torch.Tensor  # [tokens, hidden]
    ids: torch.Tensor  # int32 [tokens, top_k]; -1 is no expert.
    gates: torch.Tensor  # float32 [tokens, top_k]


class Kernel(Protocol):
    """Computes the experts: applies each bias and gate exactly once, and writes every row of `out`."""

    CAPTURABLE: bool

    def scratch(self, spec: MoeSpec) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The temporaries that XLA must provide. Raises `ValueError` for a call that the kernel cannot make."""

    def run(
        self,
        spec: MoeSpec,
        tokens: Routed,
        weights: tuple[Projection, Projection],
        out: torch.Tensor,
        scratch: tuple[torch.Tensor, ...],
    ) -> None: ...

    def matrix(self, projection: Projection, inputs: int, dtype: torch.dtype, expert: int) -> torch.Tensor:
        """One expert's matrix, unpacked, as [inputs, outputs]."""
