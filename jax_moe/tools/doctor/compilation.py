"""Checks that a model's GPU kernels compile and fit, for cards that need not be there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from bridge.spec import MoeSpec
from bridge.tools.compile_check import KIB, TARGETS, Target, compile_layer, token_counts
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.config import ModelConfig
from jax_moe.ops.attention import has_kernels
from jax_moe.tools.doctor.findings import Finding
from jax_moe.tools.weights import seeded

_PUBLISHED_SHAPES = ("20b", "120b")


class _Model(NamedTuple):
    name: str
    config: ModelConfig
    packed: bool


def examine(capabilities: Sequence[str], source: str | None, dtype: str, ranks: int) -> Iterator[Finding]:
    """Yield a finding for each card and model. The defaults are every known card, and both published shapes."""
    for capability in capabilities:
        if capability not in TARGETS:
            raise ValueError(f"unknown compute capability {capability!r}: choose among {', '.join(TARGETS)}")

    layers = [(model, _layer_of(model, dtype, ranks)) for model in _models(source)]
    for capability in capabilities or TARGETS:
        for model, layer in layers:
            yield _compile(f"{model.name} on {capability}", TARGETS[capability], model.config, layer)


def _models(source: str | None) -> list[_Model]:
    if source is None:
        return [_Model(shape, seeded.config(shape), packed=True) for shape in _PUBLISHED_SHAPES]

    checkpoint = Checkpoint(source)
    return [_Model("model", checkpoint.config, checkpoint.claims_packed)]


def _layer_of(model: _Model, dtype: str, ranks: int) -> MoeSpec:
    config = model.config
    if config.num_experts % ranks:
        raise ValueError(f"{config.num_experts} experts do not divide among {ranks} ranks")

    return MoeSpec(
        tokens=0,
        top_k=config.top_k,
        experts=config.num_experts // ranks,
        ranks=ranks,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        dtype=jnp.dtype("bfloat16" if dtype == "auto" else dtype),
        layout="ogs" if model.packed else "dense",
        alpha=config.swiglu_alpha,
        limit=config.swiglu_limit,
    )


def _compile(name: str, target: Target, config: ModelConfig, layer: MoeSpec) -> Finding:
    try:
        experts = compile_layer(target, layer, token_counts(layer.ranks))
    except ValueError as error:
        return Finding(name, "FAILED", str(error))

    # Imported late, because most machines without a GPU have no Triton.
    from jax_moe.tools.doctor.jax_kernels import compile_attention, compile_invariant

    major, minor = target.card.capability
    capability = 10 * major + minor
    others = []
    if has_kernels(layer.dtype, config.head_dim):
        others += compile_attention(capability, config) + compile_attention(capability, config, batch_invariant=True)
        others += compile_invariant(capability, config)
    most = max([experts.most_shared_bytes, *others])
    shared = f"{most / KIB:.0f} of the {target.card.name}'s {target.shared_bytes // KIB} KiB"
    summary = f"{experts.kernels + len(others)} kernels, which take up to {shared} of shared memory"
    return Finding(name, "ok" if most <= target.shared_bytes else "FAILED", summary)
