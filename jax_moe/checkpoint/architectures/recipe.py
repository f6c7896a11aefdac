"""How one of the model's tensors is made from the tensors that a checkpoint stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jax_moe.checkpoint.canonical import Shape

Array = jax.Array | np.ndarray  # Loading works on the device, and converting on the host.


def _only_part(parts: Sequence[Array]) -> Array:
    return parts[0]


def _one_part(tensor: Array) -> Sequence[Array]:
    return [tensor]


def _unchanged(tensor: jax.Array) -> jax.Array:
    return tensor


@dataclass(frozen=True)
class Recipe:
    """The tensor is `fold(join(parts))`. `join` and its inverse `split` only rearrange values."""

    parts: Mapping[str, Shape]  # The stored tensors, by name.
    join: Callable[[Sequence[Array]], Array] = _only_part
    split: Callable[[Array], Sequence[Array]] = _one_part
    fold: Callable[[jax.Array], jax.Array] = _unchanged  # Multiplies in a constant of the architecture. It rounds.
    constant: tuple[float, ...] | None = None  # If the architecture lacks the tensor: the values that stand in for it.


def constant(shape: Shape, *values: float) -> Recipe:
    """For a tensor that the checkpoint's architecture does not have. The values repeat along its last axis."""
    return Recipe(parts={}, join=lambda _: np.resize(np.array(values, np.float32), shape), constant=values)
