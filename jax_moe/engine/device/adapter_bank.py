"""The adapters that requests choose among.

On the device they lie side by side along the rank, as one wide adapter on every matrix. Each has a LoRA slot in it, and
a mask lets each token use only its own request's slot. So one step serves several adapters, with no shape of its own.

Each rank has a bank of its own, and a token's mask does not travel with it. So where ranks share the experts, the bank
covers all but the experts. So it does with FP8 activations, whose kernels take no adapter.
"""

import functools
import hashlib
import os
from collections import OrderedDict
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.checkpoint.reader import locate_adapter
from jax_moe.engine.messages import Factors, ServedAdapter
from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model, lora
from jax_moe.model.lora import Site
from jax_moe.model.lora.low_rank import LowRank
from jax_moe.validation import ceil_div, next_power_of_two

_KEPT_ON_HOST = 16  # Adapters that were read lately.
_SUMMED_AT_ONCE = 16  # By a tensor core.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BankWeights:
    matrices: dict[Site, tuple[jax.Array, jax.Array]]  # The wide `a` and `b`.
    rank: int = field(metadata={"static": True})  # Of each slot.

    def put_on(self, model: Model) -> None:
        for site, matrices in self.matrices.items():
            lora.put(model, site, wide_adapter(matrices))


def wide_adapter(matrices: tuple[jax.Array, jax.Array]) -> LowRank:
    """Return one site of the bank as an adapter. Each slot's scale is in its `b` already."""
    a, b = matrices
    return LowRank(a, b, alpha=a.shape[-1])


def _aligned(rank: int) -> int:
    """Return a slot's size with which its ranks are summed in the same groups as on a model, wherever it lies."""
    return next_power_of_two(rank) if rank < _SUMMED_AT_ONCE else ceil_div(rank, _SUMMED_AT_ONCE) * _SUMMED_AT_ONCE


def _expert_obstacle(options: EngineOptions, group_size: int) -> str | None:
    """Return why the bank cannot cover the experts, with the cure, or None if it can."""
    if options.has_fp8_activations:
        return 'with moe_activation_dtype="fp8" (--moe-activation-dtype): leave that option out'
    if group_size > 1:
        return "while ranks share them: set expert_parallel_size (--expert-parallel-size) to 1, or load it as the model"
    return None


class AdapterBank:
    def __init__(self, model: Model, options: EngineOptions, group_size: int) -> None:
        self._most_rank = options.max_lora_rank
        self._rank = _aligned(self._most_rank) if model.batch_invariant else self._most_rank  # Of a slot.
        width = options.lora_slots * self._rank
        if width > lora.MAX_RANK:
            rounded = f", since batch_invariant rounds the rank up to {self._rank}" * (self._rank != self._most_rank)
            raise ValueError(f"max_loras times max_lora_rank can be at most {lora.MAX_RANK}, not {width}{rounded}")

        self._config = model.config
        self._dtype = model.dtype
        self._base = model.base
        self._device = jax.local_devices()[0]
        self._on_host: OrderedDict[bytes, ServedAdapter] = OrderedDict()
        self._key_at: dict[int, bytes] = {}  # Of the adapter that each slot holds.

        self.weights = BankWeights({}, self._rank)
        self._expert_obstacle = _expert_obstacle(options, group_size)
        targets = set(options.lora_targets or lora.TARGETS) - ({"experts"} if self._expert_obstacle else set())
        for site in lora.sites(model.config, targets):
            a, b = (jnp.zeros(shape, model.dtype, device=self._device) for shape in site.shapes(model.config, width))
            self.weights.matrices[site] = (a, b)
            if site.layer == 0:  # So that the upload compiles now, and not once there are graphs to evict.
                self._write_matrix(site, 0, None)

    def read(self, location: str | os.PathLike[str]) -> ServedAdapter:
        """Read a PEFT folder into the host's memory. Files that have not changed since a recent read are skipped."""
        stored = locate_adapter(location)
        key = hashlib.sha256(stored.version().encode()).digest()

        if key not in self._on_host:
            adapters = stored.read(self._config, self._base)
            rank = max(adapter.a.shape[-1] for adapter in adapters.values())
            if rank > self._most_rank:
                raise ValueError(f"the adapter {location} has rank {rank}, but max_lora_rank is {self._most_rank}")
            if not adapters.keys() <= self.weights.matrices.keys():
                raise ValueError(
                    f"the adapter {location} adapts the experts, so a request cannot choose it {self._expert_obstacle}"
                )
            matrices = {site: self._scaled(site, adapter) for site, adapter in adapters.items()}
            self._on_host[key] = ServedAdapter(key, matrices)

        self._on_host.move_to_end(key)
        if len(self._on_host) > _KEPT_ON_HOST:
            self._on_host.popitem(last=False)
        return self._on_host[key]

    def hold(self, slot: int, adapter: ServedAdapter) -> None:
        """Write the adapter into a slot, unless it is there. That is in place, since a CUDA graph keeps addresses."""
        if self._key_at.get(slot) == adapter.key:
            return
        self._key_at.pop(slot, None)
        for site in self.weights.matrices:
            self._write_matrix(site, slot, adapter.matrices.get(site))
        self._key_at[slot] = adapter.key

    def _write_matrix(self, site: Site, slot: int, own: Factors | None) -> None:
        if own is None or own[0].shape[-1] < self._rank:
            own = self._padded(site, own)
        a, b = jax.device_put(own, self._device)  # A trainer's are there already.
        self.weights.matrices[site] = _written(self.weights.matrices[site], a, b, slot * self._rank)

    def _padded(self, site: Site, own: Factors | None) -> Factors:
        a, b = (np.zeros(shape, self._dtype) for shape in site.shapes(self._config, self._rank))
        if own is not None:
            own_a, own_b = own
            rank = own_a.shape[-1]
            a[..., :rank] = own_a
            b[..., :rank, :] = own_b
        return a, b

    def _scaled(self, site: Site, adapter: lora.HostAdapter) -> Factors:
        scale = self._base.factors.get(site.matrix, 1.0) * adapter.alpha / adapter.a.shape[-1]
        return adapter.a.astype(self._dtype), (adapter.b * scale).astype(self._dtype)


@functools.partial(jax.jit, donate_argnames="wide")
def _written(wide: tuple[jax.Array, jax.Array], a: jax.Array, b: jax.Array, first: int) -> tuple[jax.Array, jax.Array]:
    wide_a, wide_b = wide
    return (
        jax.lax.dynamic_update_slice_in_dim(wide_a, a, first, axis=-1),
        jax.lax.dynamic_update_slice_in_dim(wide_b, b, first, axis=-2),
    )
