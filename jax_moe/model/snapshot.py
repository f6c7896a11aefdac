"""Tells whether a user has changed a model in place, as `nnx.update` and an optimizer do."""

import operator

import jax
from flax import nnx

from jax_moe.model.model import Model


class Snapshot:
    """The objects that a model is made of. Comparing them is many times faster than flattening the model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        nodes = [node for _, node in nnx.iter_graph(model)]
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._containers = [
            vars(node) if isinstance(node, nnx.Module) else node for node in nodes if _holds_layers(node)
        ]
        self._parts = self._current_parts()
        self._arrays = [part for part in self._parts if isinstance(part, jax.Array)]

    @property
    def is_current(self) -> bool:
        parts = self._current_parts()
        is_same = len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))
        return is_same and not any(array.is_deleted() for array in self._arrays)

    def _current_parts(self) -> list[object]:
        values = [variable.get_raw_value() for variable in self._variables]
        return values + [part for container in self._containers for part in container.values()]


def _holds_layers(node: object) -> bool:
    return isinstance(node, nnx.Module | dict)
