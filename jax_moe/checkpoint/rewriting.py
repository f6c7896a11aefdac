"""The tensors that a conversion writes: the stored ones, which it may unpack and merge an adapter into."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bridge.experts import unpacked
from jax_moe.checkpoint.canonical import tensor_specs
from jax_moe.checkpoint.formats.peft import Contents
from jax_moe.checkpoint.parameters import Parameter
from jax_moe.checkpoint.updates import Updates
from jax_moe.checkpoint.weights import Weights
from jax_moe.config import ModelConfig


class RewrittenWeights:
    """Works on one tensor at a time. No constant of the architecture is folded in, into a weight or an adapter."""

    def __init__(self, config: ModelConfig, weights: Weights, dequantize: bool, merged_dtype: DTypeLike) -> None:
        self.packed = weights.packed and not dequantize
        self.specs = tensor_specs(config, self.packed)
        self.updates = Updates(config)
        self._config = config
        self._weights = weights
        self._stored = {spec.name: spec for spec in weights.specs}
        self._merged_dtype = jnp.dtype(merged_dtype)
        self._replacements: dict[Parameter, np.ndarray] = {}

    def merge(self, adapter: Contents, is_tied: bool) -> None:
        self._replacements = adapter.replacements(self._config, is_tied)
        for site, (a, b, alpha) in adapter.low_rank.items():
            self.updates.add_adapter(site, jnp.asarray(a), jnp.asarray(b * (alpha / a.shape[-1])))

    def is_changed(self, name: str) -> bool:
        return name in self.updates or any(parameter.spec.name == name for parameter in self._replacements)

    def tensor(self, name: str) -> np.ndarray:
        tensor = self._weights.as_stored(self._stored[name]) if name in self._stored else self._unpacked(name)
        for parameter, values in self._replacements.items():
            if parameter.spec.name == name:
                tensor = tensor.astype(jnp.promote_types(tensor.dtype, values.dtype))
                tensor[parameter.rows] = values

        if name not in self.updates:
            return tensor
        return np.asarray(self.updates.merged(name, jnp.asarray(tensor)).astype(self._merged_dtype))

    def _unpacked(self, name: str) -> np.ndarray:
        blocks, scales = (self.tensor(f"{name}_{part}") for part in ("blocks", "scales"))
        return np.asarray(unpacked(jnp.asarray(blocks), jnp.asarray(scales), jnp.dtype(jnp.bfloat16)))
