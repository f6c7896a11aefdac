"""Puts low-rank adapters (LoRA) on a model, and finds them again."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from flax import nnx

from jax_moe.distributed.ranks import ranks_of
from jax_moe.model import sharding
from jax_moe.model.lora.low_rank import LowRank
from jax_moe.model.lora.targets import HEAD, MAX_RANK, TARGETS, Site, sites
from jax_moe.validation import check_integer, check_number

if TYPE_CHECKING:  # The model's layers import this package for `LowRank`.
    from jax_moe.model.model import Model

__all__ = [
    "HEAD",
    "MAX_RANK",
    "TARGETS",
    "HostAdapter",
    "Site",
    "adapters_of",
    "add_lora",
    "attach",
    "for_sampling",
    "put",
    "sites",
]


class HostAdapter(NamedTuple):
    """A `LowRank` on the host, in float32 and with every rank's experts."""

    a: np.ndarray
    b: np.ndarray
    alpha: float


def add_lora(
    model: "Model",
    rank: int = 16,
    alpha: float = 32,
    targets: Collection[str] = ("attention", "experts"),
    *,
    rngs: nnx.Rngs,
) -> None:
    """Put low-rank adapters on every layer, in place. They are `nnx.LoRAParam`s in float32, and at first add nothing.

    Args:
        model: From `jax_moe.load`. On a mesh, every process calls this with the same arguments.
        rank: From 1 to 256.
        alpha: An adapter's product is scaled by `alpha / rank`.
        targets: "attention" is the query, key, value and output matrices. "experts" is both matrices of every expert,
            whose weights stay packed. "router" is each layer's router, and "head" the matrix that gives the logits.
        rngs: Seeds the adapters. Their values are the same on any mesh.
    """
    ranks = ranks_of(model.mesh)
    with ranks.synchronized():
        check_integer("rank", rank, 1, MAX_RANK)
        check_number("alpha", alpha, 1e-6, 1e6)
        new_sites = sites(model.config, targets)
        if adapters_of(model).keys() & new_sites:
            raise ValueError("the model has adapters on those targets already: train those, or load its base again")

    seed = np.asarray(jax.random.key_data(rngs.params())).tolist()
    ranks.check_same("other adapters", {"rank": rank, "alpha": alpha, "targets": sorted(targets), "key": seed})

    random = np.random.default_rng(seed)
    for site in new_sites:
        a_shape, b_shape = site.shapes(model.config, rank)
        bound = 1 / math.sqrt(a_shape[-2])  # As in PEFT.
        a = random.uniform(-bound, bound, a_shape).astype(np.float32)
        attach(model, site, HostAdapter(a, np.zeros(b_shape, np.float32), alpha))


def attach(model: "Model", site: Site, adapter: HostAdapter) -> None:
    """Copy an adapter to the model's devices, and put it on a matrix."""
    a = sharding.from_host(adapter.a, model.mesh, site.per_expert)
    b = sharding.from_host(adapter.b, model.mesh, site.per_expert)
    put(model, site, LowRank(a, b, float(adapter.alpha), model.base.factors.get(site.matrix, 1.0)))


def put(model: "Model", site: Site, adapter: LowRank) -> None:
    block = model.blocks[site.layer]
    if site == HEAD:
        model.head_lora = nnx.data(adapter)
    elif site.matrix == "router":
        block.moe.router_lora = nnx.data(adapter)
    elif site.per_expert:
        block.moe.experts_lora = nnx.data({**(block.moe.experts_lora or {}), site.matrix: adapter})
    else:
        block.attention.lora = nnx.data({**(block.attention.lora or {}), site.matrix: adapter})


def adapters_of(model: "Model") -> dict[Site, LowRank]:
    in_layers = {
        Site(layer, matrix): adapter
        for layer, block in enumerate(model.blocks)
        for adapters in (block.attention.lora, block.moe.experts_lora, {"router": block.moe.router_lora})
        for matrix, adapter in (adapters or {}).items()
    }
    return {site: adapter for site, adapter in (in_layers | {HEAD: model.head_lora}).items() if adapter is not None}


def for_sampling(model: "Model") -> "Model":
    """Return this rank's part of the model, with its adapters scaled and in the model's dtype.

    The result shares every other array with `model`, which is left as it is. Adapters stay unmerged: packed experts
    cannot take them, and rounding to bfloat16 would swallow a small update.
    """
    model = sharding.own_part(model.without_base(), model.mesh)
    with jax.set_mesh(None):
        for site, adapter in adapters_of(model).items():
            a, b = adapter.arrays(model.dtype)
            put(model, site, LowRank(a, b, alpha=adapter.rank))
    return model
