"""The one tree of weights that every format yields, and the recipes that make it from stored tensors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig

Shape = tuple[int, ...]
MXFP4_GROUP = 32


class Recipe(NamedTuple):
    """`make` gets the stored `parts`, in order and in the compute dtype, and returns one canonical tensor."""

    parts: dict[str, Shape]
    make: Callable[..., jax.Array] = lambda tensor: tensor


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
