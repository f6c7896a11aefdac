"""One low-rank adapter (LoRA), and what it needs to know of the checkpoint that it adapts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
from flax import nnx
from jax.typing import DTypeLike

from bridge import spec


@dataclass(frozen=True)
class Base:
    """The checkpoint that a model was loaded from.

    It is a part of the model's structure as a pytree, so a `jit` never hands back one model with another's base.
    """

    name: str = ""  # A hub id, a URL or an absolute path.
    revision: str | None = None
    # The constants that loading multiplied into some matrices, by the matrix's name.
    factors: Mapping[str, float] = field(default_factory=dict, hash=False)
    is_saved_with_factors: bool = False  # Whether `save` wrote it with an earlier base's factors multiplied in.
    # The checksums of this rank's weights as they were loaded, which tell `save_adapter` what else was trained.
    checksums: Mapping[str, int] = field(default_factory=dict, hash=False, repr=False)


class LowRank(nnx.Module):
    """An adapter, which adds `factor * alpha / rank * a @ b` to a matrix [inputs, outputs] without changing it.

    `a` and `b` have PEFT's values, so they also have its gradients. The experts' have a first axis, by expert.
    """

    def __init__(self, a: jax.Array, b: jax.Array, alpha: float, factor: float = 1.0) -> None:
        self.a = nnx.LoRAParam(a)  # [..., inputs, rank]
        self.b = nnx.LoRAParam(b)  # [..., rank, outputs]
        self.alpha = alpha
        self.factor = factor  # From `Base.factors`.

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def arrays(self, dtype: DTypeLike) -> spec.LowRank[jax.Array]:
        """Return `a` and `b` in this dtype, with the scale multiplied into `b`."""
        scale = self.factor * self.alpha / self.rank
        b = self.b[...] if scale == 1 else self.b[...] * scale
        return spec.LowRank(self.a[...].astype(dtype), b.astype(dtype))
