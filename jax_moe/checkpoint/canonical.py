"""The one tree of weights that every format yields, and the recipes that make it from stored tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bridge.spec import MXFP4_GROUP
from jax_moe.config import ModelConfig

Shape = tuple[int, ...]


def _same(tensor: jax.Array) -> jax.Array:
    return tensor


class Recipe(NamedTuple):
    """How one canonical tensor relates to the stored `parts`. `make` and its inverse `split` only rearrange."""

    parts: dict[str, Shape]
    make: Callable[..., jax.Array] = _same
    split: Callable[[jax.Array], Sequence[jax.Array]] = lambda tensor: [tensor]
    fold: Callable[[jax.Array], jax.Array] = _same  # Multiplies in a constant of the architecture. It rounds.


def constant(shape: Shape, value: float) -> Recipe:
    return Recipe({}, lambda: jnp.full(shape, value))


def is_packed(name: str) -> bool:
    return name.endswith(("_blocks", "_scales"))


def model_shapes(config: ModelConfig) -> dict[str, Shape]:
    table = config.vocab_size, config.hidden_size
    return {"embedding": table, "norm": (config.hidden_size,), "head": table}


def layer_shapes(config: ModelConfig, packed: bool) -> dict[str, Shape]:
    """The tensors under `layers.N.`. Those under `experts.` are the arguments of `bridge.Experts`."""
    hidden, inner, experts = config.hidden_size, config.intermediate_size, config.num_experts
    shapes: dict[str, Shape] = {
        "attention_norm": (hidden,),
        "qkv": (sum(config.qkv_sizes), hidden),
        "qkv_bias": (sum(config.qkv_sizes),),
        "out": (hidden, config.qkv_sizes[0]),
        "out_bias": (hidden,),
        "sinks": (config.num_heads,),
        "moe_norm": (hidden,),
        "router": (experts, hidden),
        "router_bias": (experts,),
    }
    for name, inputs, outputs in (("gate_up", hidden, 2 * inner), ("down", inner, hidden)):
        if packed:
            shapes[f"experts.{name}_blocks"] = experts, outputs, inputs // MXFP4_GROUP, MXFP4_GROUP // 2
            shapes[f"experts.{name}_scales"] = experts, outputs, inputs // MXFP4_GROUP
        else:
            shapes[f"experts.{name}"] = experts, inputs, outputs
        shapes[f"experts.{name}_bias"] = experts, outputs
    return shapes


def shapes(config: ModelConfig, packed: bool) -> dict[str, Shape]:
    layer = layer_shapes(config, packed)
    layers = {f"layers.{index}.{name}": shape for index in range(len(config.windows)) for name, shape in layer.items()}
    return model_shapes(config) | layers


def groups(names: Iterable[str]) -> dict[str, list[str]]:
    """The pieces in which checkpoints are written, so that no more than one is in memory: a layer, or a table."""
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(".".join(name.split(".")[:2]), []).append(name)
    return found
