"""What a model's decode steps cost, with drafts and without, from its sizes and a few facts of the device."""

from typing import NamedTuple

import jax

from bridge.interop import nbytes
from jax_moe.engine.speculation.drafters import Drafter
from jax_moe.engine.speculation.policy import StepCosts
from jax_moe.model import Model


class _Device(NamedTuple):
    flops_per_byte: float
    # The time that a layer's kernels take to start, as bytes that could be read in it.
    layer_overhead: float
    dense_again: float  # Products of several rows are slower than those of one, by this many reads of their weights.


_DEVICES = {
    "gpu": _Device(flops_per_byte=240, layer_overhead=75e6, dense_again=0.3),  # Estimated for an H100.
    "cpu": _Device(flops_per_byte=6, layer_overhead=5e6, dense_again=3.5),  # Fitted to Granite on two cores.
}


def step_costs(model: Model, drafter: Drafter, drafts: int, ranks: int) -> StepCosts:
    """Estimate the costs for one rank's part of a model whose experts `ranks` share."""
    config = model.config
    device = _DEVICES[jax.default_backend()]
    itemsize = model.dtype.itemsize

    experts = nbytes([block.moe.experts for block in model.blocks])
    dense = nbytes((model.blocks, model.head)) - experts
    chosen_weights = config.num_layers * config.top_k * 3 * config.hidden_size * config.intermediate_size
    return StepCosts(
        fixed=dense + config.num_layers * device.layer_overhead,
        experts=experts,
        inactive=(1 - config.top_k / config.num_experts) ** ranks,
        per_token=2 * (dense / itemsize + chosen_weights) / device.flops_per_byte,
        per_key=config.windows.count(None) * sum(config.qkv_sizes[1:]) * itemsize,
        drafting=drafts * drafter.bytes_per_draft + dense * device.dense_again,
    )
