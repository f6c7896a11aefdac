"""The weights as the compiled programs take them, and the checks for replacing them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import jax
from jax.tree_util import PyTreeDef

from bridge.interop import shapes_of
from jax_moe.engine.device.adapter_bank import BankWeights, wide_adapter
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.model import Model, lora
from jax_moe.model.head import Head

if TYPE_CHECKING:
    from jax_moe.ops.screen import Screen

Module = TypeVar("Module")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat(Generic[Module]):
    """A module that is flattened once. `jit` dispatches it many times faster than the module itself."""

    leaves: list[jax.Array]
    tree: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def of(cls, module: Module) -> "Flat[Module]":
        return cls(*jax.tree.flatten(module))

    def module(self) -> Module:
        return self.tree.unflatten(self.leaves)


class Weights(NamedTuple):
    model: Flat[Model]
    drafter: Flat[Drafter | None]
    bank: BankWeights | None
    screen: "Screen | None" = None  # Of the head, for a program that also samples.

    def adapted_model(self) -> Model:
        model = self.model.module()
        if self.bank:
            self.bank.put_on(model)
        return model


class HeadWeights(NamedTuple):
    """The part of `Weights` that gives the logits. A program that takes only these is quicker to launch."""

    head: Flat[Head]
    bank: tuple[jax.Array, jax.Array] | None  # The bank's matrices for the head.
    screen: "Screen | None"

    def adapted_head(self) -> Head:
        head = self.head.module()
        return head if self.bank is None else Head(head.kernels, head.layer, wide_adapter(self.bank))


def check_replacement(model: Model, before: Model) -> None:
    """Refuse weights for which the engine's memory was not laid out."""
    if _adapter_ranks(model) != _adapter_ranks(before):
        raise ValueError("the new weights have other adapters than the LLM's: call add_lora before making the LLM")
    if _architecture(model) != _architecture(before):
        raise ValueError(
            "the new weights differ from the LLM's in architecture, dtype, backend, batch_invariant or number of ranks"
        )


def share_programs(model: Model, other: Model) -> bool:
    return _layers(model) == _layers(other)


def _adapter_ranks(model: Model) -> dict[lora.Site, int]:
    return {site: adapter.rank for site, adapter in lora.adapters_of(model).items()}


def _architecture(model: Model) -> object:
    """Return what the cache and the memory's budget were made for."""
    experts = [(block.moe.backend, shapes_of(jax.tree.leaves(block.moe.experts))) for block in model.blocks]
    return model.config, model.dtype, model.kernels, experts


def _layers(model: Model) -> object:
    """Return all that a program is compiled for. The tokenizer may differ."""
    leaves, tree = jax.tree.flatten((model.embedding, model.blocks, model.norm, model.adapted_head))
    return shapes_of(leaves), tree
