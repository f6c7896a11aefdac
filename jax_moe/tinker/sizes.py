"""The shape of a client's adapter, and whether training it fits the memory."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_moe.distributed import memory
from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model, lora
from jax_moe.ops import loss
from jax_moe.tinker.packing import full_row_tokens

ALPHA = 32  # Tinker has this alpha at every rank, and its cookbook's learning rates assume it.
TARGET_OF_FLAG = {"train_attn": "attention", "train_mlp": "experts", "train_unembed": "head"}

# Bytes for each parameter. A client keeps its adapter, its gradients and Adam's two moments in float32, and a snapshot
# for sampling in bfloat16. While it trains, it has the gradients of a request and of a row, and a copy in bfloat16.
_BYTES_KEPT = 4 * 4 + 2
_BYTES_WHILE_TRAINING = 2 * 4 + 2


class AdapterShape(NamedTuple):
    rank: int
    targets: tuple[str, ...]  # As for `add_lora`.

    @classmethod
    def covering(cls, shapes: Iterable["AdapterShape"]) -> "AdapterShape":
        """Return the smallest shape that holds each of these."""
        given = [NO_ADAPTER, *shapes]
        targets = tuple(target for target in lora.TARGETS if any(target in shape.targets for shape in given))
        return cls(max(shape.rank for shape in given), targets)

    @property
    def lora_slots(self) -> int:
        """Return how many adapters of this shape are sampled from at once. Every step pays for all their ranks."""
        return min(EngineOptions(enable_lora=True, max_lora_rank=self.rank).lora_slots, 4)

    def parameters(self, model: Model) -> int:
        sites = lora.sites(model.config, self.targets)
        return sum(math.prod(shape) for site in sites for shape in site.shapes(model.config, self.rank))


NO_ADAPTER = AdapterShape(0, ())


def check_fits(model: Model, shape: AdapterShape, others: Sequence[AdapterShape]) -> None:
    """Refuse a new adapter if it, or one of the others, could then not train. The sampler must hold no memory."""
    free = memory.free_bytes()

    def needed(new: AdapterShape) -> int:
        bank = AdapterShape.covering([new, *others])
        sampling = bank.lora_slots * bank.parameters(model) * model.dtype.itemsize
        training = _BYTES_WHILE_TRAINING * max(each.parameters(model) for each in (new, *others)) + _row_bytes(model)
        return _BYTES_KEPT * new.parameters(model) + sampling + training

    def highest_rank(targets: tuple[str, ...]) -> int:
        return next((rank for rank in range(shape.rank, 0, -1) if needed(AdapterShape(rank, targets)) <= free), 0)

    if needed(shape) <= free:
        return

    remedies = []
    if rank := highest_rank(shape.targets):
        remedies.append(f"rank {rank} would fit")
    without_experts = tuple(target for target in shape.targets if target != "experts")
    if without_experts not in ((), shape.targets) and (rank := highest_rank(without_experts)):
        remedies.append(f"with train_mlp=False, rank {rank} would fit")
    raise ValueError(
        f"an adapter of rank {shape.rank} has {shape.parameters(model):,} parameters, and training it needs "
        f"{needed(shape) / 1e9:.2f} GB, but {free / 1e9:.2f} GB are free: "
        + ("; ".join(remedies) or "no rank would fit, so close other training clients or use a larger GPU")
    )


def _row_bytes(model: Model) -> int:
    """Estimate what a full row's pass holds: each block's input, one block's temporaries, and a chunk of logits."""
    config = model.config
    per_token = config.num_layers * config.hidden_size
    per_token += 8 * config.top_k * (config.hidden_size + config.intermediate_size)
    logits = 3 * loss.CHUNK * config.vocab_size * 4
    return full_row_tokens(config.context_length) * per_token * model.dtype.itemsize + logits
