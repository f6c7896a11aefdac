"""The matrices that can have an adapter, and the shapes of their adapters."""

from collections.abc import Collection
from typing import NamedTuple

from jax_moe.config import ModelConfig

MAX_RANK = 256  # The experts' kernel holds a row of this length in registers.
TARGETS = {
    "attention": ("q", "k", "v", "out"),
    "experts": ("gate_up", "down"),
    "router": ("router",),
    "head": ("head",),
}


class Site(NamedTuple):
    """A matrix that can have an adapter."""

    layer: int  # 0 for the head, which is in no layer: as a key of a pytree, a site must be sortable.
    matrix: str  # One of those in `TARGETS`.

    @property
    def per_expert(self) -> bool:
        return self.matrix in TARGETS["experts"]

    def shapes(self, config: ModelConfig, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of an adapter's `a` and `b`."""
        hidden = config.hidden_size
        q_size, k_size, v_size = config.qkv_sizes
        inputs, outputs = {
            "q": (hidden, q_size),
            "k": (hidden, k_size),
            "v": (hidden, v_size),
            "out": (q_size, hidden),
            "gate_up": (hidden, 2 * config.intermediate_size),
            "down": (config.intermediate_size, hidden),
            "router": (hidden, config.num_experts),
            "head": (hidden, config.vocab_size),
        }[self.matrix]

        experts = (config.num_experts,) if self.per_expert else ()
        return (*experts, inputs, rank), (*experts, rank, outputs)


HEAD = Site(0, "head")


def sites(config: ModelConfig, targets: Collection[str] = TARGETS) -> list[Site]:
    """Return every matrix of these targets, layer by layer."""
    if not targets or not set(targets) <= TARGETS.keys():
        raise ValueError(f"targets must be a list with any of {', '.join(TARGETS)}, not {targets!r:.80}")

    matrices = [matrix for target in TARGETS if target in targets for matrix in TARGETS[target]]
    in_layers = [Site(layer, matrix) for layer in range(config.num_layers) for matrix in matrices if matrix != "head"]
    return [*in_layers, HEAD] if "head" in matrices else in_layers
