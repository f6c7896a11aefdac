"""Gives an engine's view of a model the experts' FP8 kernels, if `moe_activation_dtype` asks for them."""

import jax

from bridge.experts import check_experts
from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model, lora


def with_activation_dtype(model: Model, options: EngineOptions) -> Model:
    """Return a view that shares all arrays with `model`, which stays exact. Raises if the kernels cannot run it."""
    if not options.has_fp8_activations:
        return model

    options.invariance_for(model.batch_invariant)
    if any(site.per_expert for site in lora.adapters_of(model)):
        raise ValueError(
            'moe_activation_dtype="fp8" cannot go with adapters on the experts, which this model has: '
            "adapt only other targets, or leave the option out"
        )

    view = jax.tree.map(lambda array: array, model)
    for block in view.blocks:
        block.moe.backend = block.moe.backend._replace(activation_dtype="fp8")
        check_experts(block.moe.backend, block.moe.expert_arrays, view.dtype)
    return view
