"""What a kernel is told about one MoE call: its static shapes and options, its tokens and its weights.

A *pair* is one token with one of its experts. Pair `token * top_k + k` is that token's k-th choice.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
import torch

MXFP4_GROUP = 32  # Values that share a scale.
MXFP4_GROUP_BYTES = 16
NO_EXPERT = -1

# "mxfp4" is the checkpoint's order of bytes; "ogs" is the same values, swizzled for this GPU's `matmul_ogs`.
Layout = Literal["dense", "mxfp4", "ogs"]

# "auto" is the tokens' own dtype. "fp8" rounds the inputs of both products to E4M3, unless the batch is small.
ActivationDtype = Literal["auto", "fp8"]

# A record holds JAX arrays or their shapes outside the custom call, and torch tensors inside it.
Array = TypeVar("Array")

# A kernel's temporaries: a pytree of its own design, which only it reads.
Scratch: TypeAlias = Any


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    tokens: int  # The most that this rank may receive.
    top_k: int
    experts: int  # On this rank.
    ranks: int
    hidden: int
    intermediate: int
    dtype: np.dtype
    layout: Layout
    alpha: float  # SwiGLU's.
    limit: float | None  # SwiGLU's.
    gate_up_rank: int = 0  # Of its adapter, if it has one.
    down_rank: int = 0
    masks_adapters: bool = False
    batch_invariant: bool = False  # Whether a token's result must have the same bits among any other tokens.
    activation_dtype: ActivationDtype = "auto"

    @property
    def adapter_rank(self) -> int:
        return max(self.gate_up_rank, self.down_rank)

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    @property
    def token_shapes(self) -> "Routed[jax.ShapeDtypeStruct]":
        mask = jax.ShapeDtypeStruct((self.tokens, self.adapter_rank), np.int16)
        return Routed(
            x=jax.ShapeDtypeStruct((self.tokens, self.hidden), self.dtype),
            ids=jax.ShapeDtypeStruct((self.tokens, self.top_k), np.int32),
            gates=jax.ShapeDtypeStruct((self.tokens, self.top_k), np.float32),
            adapter_mask=mask if self.masks_adapters else None,
        )


class LowRank(NamedTuple, Generic[Array]):
    """An adapter, in the tokens' dtype: each expert's matrix acts as if `a @ b` were added to it."""

    a: Array  # [experts, inputs, rank]
    b: Array  # [experts, rank, outputs]


class Adapters(NamedTuple, Generic[Array]):
    gate_up: LowRank[Array] | None
    down: LowRank[Array] | None


class Projection(NamedTuple, Generic[Array]):
    """One matrix of every expert."""

    weight: Array  # Dense: [experts, inputs, outputs]. MXFP4: uint8, in the order of the `Layout`.
    scales: Array | None  # None for dense weights.
    bias: Array  # float32 [experts, outputs]
    adapter: LowRank[Array] | None = None


class Weights(NamedTuple, Generic[Array]):
    gate_up: Projection[Array]  # From hidden to 2 * intermediate.
    down: Projection[Array]  # From intermediate to hidden.

    @property
    def adapters(self) -> Adapters[Array]:
        return Adapters(self.gate_up.adapter, self.down.adapter)


class Routed(NamedTuple, Generic[Array]):
    """Tokens and where they go."""

    x: Array  # [tokens, hidden]
    ids: Array  # int32 [tokens, top_k]: an expert, or `NO_EXPERT`.
    gates: Array  # float32 [tokens, top_k]
    # Several adapters can lie side by side along the rank. No exchange carries this, so it is for a lone process.
    # It has 16 bits because Triton reorders a product's sum if a factor depends on a narrower array.
    adapter_mask: Array | None = None  # int16 [tokens, rank]: 1 for the part that each token uses.


class Backward(Protocol):
    """One call's backward pass, from which each gradient is taken when it is wanted."""

    def to_x(self, d_x: torch.Tensor) -> None:
        """Write `d_x` [tokens, hidden]."""

    def to_gates(self) -> torch.Tensor:
        """The gates' gradient [tokens, top_k]."""

    def to_weights(self, d_weights: Weights[torch.Tensor]) -> None:
        """Write `d_weights`, but for its adapters. A packed matrix is not trained, and has None there."""

    def to_adapters(self, d_adapters: Adapters[torch.Tensor]) -> None:
        """Write `d_adapters`."""


class Kernel(Protocol):
    """Computes the experts of one rank."""

    def is_capturable(self, spec: MoeSpec) -> bool:
        """Whether a CUDA graph may record `run`."""

    def scratch(self, spec: MoeSpec) -> Scratch:
        """The shapes of the temporaries that XLA must provide. Raises `ValueError` for a call that cannot be made."""

    def warm_up(self, spec: MoeSpec, weights: Weights[jax.ShapeDtypeStruct]) -> None:
        """Compile what `run` needs for these shapes, before it is captured."""

    def run(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        out: torch.Tensor,
        scratch: Scratch,
    ) -> None:
        """Write every row of `out` [tokens, hidden], applying each bias and gate exactly once."""

    def backward_scratch(self, spec: MoeSpec) -> Scratch:
        """As `scratch`, for `backward`."""

    def backward(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        d_out: torch.Tensor,
        scratch: Scratch,
    ) -> Backward:
        """From `d_out`, the gradient of `run`'s result. It computes the activations again."""
