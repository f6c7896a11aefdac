"""Which matrix each pair of A and B in a file adapts, under PEFT's names or under another trainer's.

- Tinker calls attention `attn` and the head `unembed_tokens`. Its `w1`, `w3` and `w2` are the gate, `up` and the down
  matrix of all the experts.
- Its cookbook converts those to `experts.N.gate_proj`, `up_proj` and `down_proj`.
- Unsloth's 4-bit models have a linear layer for each expert: `experts.gate_up_projs.N` and `down_projs.N`.
- A router is a linear layer in some of Unsloth's models, and in Granite under `transformers` 4.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from jax_moe.checkpoint.formats.peft.contents import PARAMETER_NAMES, PREFIX, module_of, pair_names, site_sizes
from jax_moe.checkpoint.formats.tensors import TensorReader
from jax_moe.config import ModelConfig
from jax_moe.model import lora
from jax_moe.model.lora import Site


class GateOrUp(enum.IntEnum):
    """A half of an expert's first matrix. The value is its first column, since we interleave the two."""

    GATE = 0
    UP = 1


class Pair(NamedTuple):
    """An A and a B, which may adapt only a part of their site."""

    module: str
    expert: int | None = None  # None for all of them.
    half: GateOrUp | None = None  # None for all the outputs.
    is_stacked: bool = False  # Whether it has all the experts along its rank, as PEFT has.

    @property
    def names(self) -> tuple[str, str]:
        return pair_names(self.module)


# Each part of an expert: its half, Tinker's name, and the cookbook's.
_PARTS: dict[str, list[tuple[GateOrUp | None, str, str]]] = {
    "gate_up": [(GateOrUp.GATE, "w1", "gate_proj"), (GateOrUp.UP, "w3", "up_proj")],
    "down": [(None, "w2", "down_proj")],
}


def stored_pairs(config: ModelConfig, tensors: TensorReader) -> dict[Site, list[Pair]]:
    """Return the pairs of each matrix that the file adapts."""
    found: dict[Site, list[Pair]] = {}
    for site in lora.sites(config):
        for spelling in _spellings(config, site):
            pairs = [pair for pair in spelling if _is_stored(config, site, pair, tensors)]
            if pairs and site in found:
                first, second = (PREFIX + each[0].module for each in (found[site], pairs))
                raise ValueError(f"{tensors.folder}: {first} and {second} are two adapters on one matrix")
            if pairs:
                found[site] = pairs
    return found


def _spellings(config: ModelConfig, site: Site) -> Iterator[list[Pair]]:
    """Yield all the pairs that the site can have, for each way to name them."""
    module = module_of(config, site)
    if site.per_expert:
        yield from _expert_spellings(module, site.matrix, range(config.num_experts))
        return

    if site == lora.HEAD:
        others = ["model.unembed_tokens"]
    elif site.matrix == "router":
        others = [f"{module}.linear", f"{module}.layer"]
    else:
        others = [module.replace("self_attn", "attn")]
    yield from ([Pair(name)] for name in (module, *others))


def _expert_spellings(module: str, matrix: str, experts: range) -> Iterator[list[Pair]]:
    yield [Pair(module, is_stacked=True)]
    yield [Pair(f"{module}.base_layer", is_stacked=True)]
    yield [Pair(f"{module}.{name}", half=half) for half, name, _ in _PARTS[matrix]]
    yield [Pair(f"{module}.{expert}.{name}", expert, half) for expert in experts for half, _, name in _PARTS[matrix]]
    yield [Pair(f"{module}.{PARAMETER_NAMES[matrix]}s.{expert}", expert) for expert in experts]


def _is_stored(config: ModelConfig, site: Site, pair: Pair, tensors: TensorReader) -> bool:
    a, b = (tensors.stored.get(name) for name in pair.names)
    if a is None or b is None:
        return False
    # Only the widths tell which matrix a stacked pair belongs to, whether or not A and B are swapped.
    return not pair.is_stacked or sorted(a.shape[-1:] + b.shape[:1]) == sorted(site_sizes(config, site))
