"""A model's weights as the parameters of `transformers`: finding those that have changed, and replacing them."""

import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_moe.checkpoint.architectures import ARCHITECTURES
from jax_moe.checkpoint.canonical import Shape, TensorSpec, tensor_specs
from jax_moe.checkpoint.checksum import checksum, checksum_on_host
from jax_moe.config import ModelConfig
from jax_moe.model import Model
from jax_moe.model.constant import Constant
from jax_moe.model.lora.low_rank import Base

_SLAB_ROWS = 64  # Few enough to stay in a CPU's cache.


class Parameter(NamedTuple):
    """One of the model's tensors, or the rows of `qkv` that are the queries', the keys' or the values'."""

    name: str  # In `transformers` if it has a `module`, and otherwise the tensor's own.
    module: str  # Empty for sinks and experts, whose modules hold adapters too.
    spec: TensorSpec
    first_row: int
    shape: Shape
    multiplier: str = ""  # Its key in `Base.factors`.

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0])


def specs_of(model: Model) -> list[TensorSpec]:
    return tensor_specs(model.config, packed=model.blocks[0].moe.experts.layout != "dense")


def variable_for(model: Model, spec: TensorSpec) -> nnx.Variable:
    """Return the variable, or the constant, in which a model without wrappers holds that tensor."""
    return operator.attrgetter(spec.path)(model if spec.layer is None else model.blocks[spec.layer])


def savable_parameters(config: ModelConfig) -> list[Parameter]:
    """Return the parameters that an adapter can replace."""
    return [each for spec in tensor_specs(config, packed=False) for each in _parameters(config, spec) if each.module]


def parameter_for(config: ModelConfig, role: str) -> Parameter:
    """Return the embedding or the head."""
    return next(each for each in savable_parameters(config) if each.spec.role == role)


def _parameters(config: ModelConfig, spec: TensorSpec) -> Iterator[Parameter]:
    if spec.per_expert or spec.role == "sinks":
        yield Parameter(spec.name, "", spec, 0, spec.shape)
        return

    first_row = 0
    for own_name, shape in spec.modules(config).items():
        module = ARCHITECTURES[config.model_type].module_name(own_name, spec.layer)
        multiplier = own_name if spec.kind == "weight" else ""
        yield Parameter(f"{module}.{spec.kind}", module, spec, first_row, shape, multiplier)
        first_row += shape[0]


def trainable_parameters(model: Model) -> list[Parameter]:
    parameters: list[Parameter] = []
    for spec in specs_of(model):
        if not spec.packed and not isinstance(variable_for(model, spec), Constant):
            parameters += _parameters(model.config, spec)
    return parameters


def checksums(model: Model) -> dict[str, int]:
    """Return a checksum for each trainable parameter of one rank's part of a model, by name."""
    return {
        each.name: checksum(variable_for(model, each.spec).get_value(), each.rows)
        for each in trainable_parameters(model)
    }


def is_loaded_head(config: ModelConfig, base: Base, values: np.ndarray) -> bool:
    """Return whether a head from `transformers` equals the base's. This runs on the host: the device may be full."""
    parameter = parameter_for(config, "head")
    multiplier = np.float32(base.factors.get(parameter.multiplier, 1))

    def slabs(dtype: DTypeLike) -> Iterator[np.ndarray]:
        for first in range(0, len(values), _SLAB_ROWS):
            yield (values[first : first + _SLAB_ROWS].astype(dtype).astype(np.float32) * multiplier).astype(dtype)

    # The checksum is of the weight as the model holds it, in either dtype.
    loaded = base.checksums.get(parameter.name)
    return any(checksum_on_host(slabs(dtype), values.size) == loaded for dtype in (jnp.bfloat16, jnp.float32))


def values_of(model: Model, parameter: Parameter) -> np.ndarray:
    """Return a parameter on the host, as `transformers` would have it."""
    # JAX keeps a host copy for as long as its array lives.
    values = np.asarray(variable_for(model, parameter.spec)[parameter.rows].copy())
    multiplier = model.base.factors.get(parameter.multiplier, 1)
    return values if multiplier == 1 else values.astype(np.float32) / np.float32(multiplier)


def replace(model: Model, parameters: Mapping[Parameter, np.ndarray]) -> None:
    """Set parameters of one rank's part of a model, from values as `transformers` has them."""
    for parameter, values in parameters.items():
        variable = variable_for(model, parameter.spec)
        if isinstance(variable, Constant):
            raise ValueError(f"the adapter has {parameter.name}, but its base has no such weight")

        multiplier = model.base.factors.get(parameter.multiplier, 1)
        folded = values if multiplier == 1 else values.astype(np.float32) * np.float32(multiplier)
        variable[parameter.rows] = folded.astype(variable.dtype)
