"""`moe_activation_dtype="fp8"`: what it refuses, and what it leaves alone. Its kernels run only in the GPU's tests."""

from unittest import mock

import jax
import pytest
from flax import nnx

import jax_moe
from bridge.experts import MoeBackend
from jax_moe import LLM
from jax_moe.engine.options import EngineOptions
from jax_moe.ops.kernels import Kernels

FP8 = {"moe_activation_dtype": "fp8", "max_num_seqs": 1, "max_num_batched_tokens": 8, "kv_cache_bytes": 1 << 22}


@pytest.fixture
def accepted(monkeypatch):
    """Let the torch backend stand for Hopper's."""
    monkeypatch.setattr(MoeBackend, "check", lambda self: None)


def adapted(narrow, *targets):
    model = jax_moe.load(narrow.dense)
    jax_moe.add_lora(model, rank=2, targets=targets, rngs=nnx.Rngs(0))
    return model


def test_other_dtypes_and_other_backends_are_refused(narrow):
    with pytest.raises(ValueError, match="must be auto or fp8, not 'int8'"):
        LLM("/no/weights/are/read", moe_activation_dtype="int8")
    with pytest.raises(ValueError, match='moe_activation_dtype="fp8" needs the ogs backend on a Hopper GPU'):
        LLM(narrow.mxfp4, backend="torch", **FP8)


def test_batch_invariance_is_refused_if_asked_for_and_otherwise_turned_off(narrow_model, monkeypatch):
    with mock.patch("jax_moe.engine.options.logger") as logger:
        assert EngineOptions(**FP8).invariance_for(None) is False
    message, *values = logger.warning.call_args.args
    assert "moe_activation_dtype fp8 turns batch invariance off" in message % tuple(values)

    with pytest.raises(ValueError, match="moe_activation_dtype fp8 cannot go with batch_invariant"):
        LLM("/no/weights/are/read", **FP8, batch_invariant=True)
    monkeypatch.setattr(Kernels, "batch_invariant", True)
    with pytest.raises(ValueError, match="moe_activation_dtype fp8 cannot go with batch_invariant"):
        LLM(narrow_model, **FP8)


def test_adapters_are_refused_only_on_the_experts(narrow, narrow_model, accepted, tmp_path):
    models = {target: adapted(narrow, target) for target in ("attention", "experts")}
    LLM(models["attention"], **FP8)
    with pytest.raises(ValueError, match="cannot go with adapters on the experts"):
        LLM(models["experts"], **FP8)

    for target, model in models.items():
        jax_moe.save_adapter(model, tmp_path / target)
    engine = LLM(narrow_model, **FP8, enable_lora=True)._engine
    assert engine.read_adapter(tmp_path / "attention").matrices
    with pytest.raises(
        ValueError, match='adapts the experts, so a request cannot choose it with moe_activation_dtype="'
    ):
        engine.read_adapter(tmp_path / "experts")


def test_the_engine_shares_the_arrays_and_leaves_the_model_exact(narrow_model, accepted):
    def addresses(model):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(model)]

    engine = LLM(narrow_model, **FP8)._engine
    engine.update_weights(narrow_model)
    sampled = engine.runner._model.module()

    assert {block.moe.backend.activation_dtype for block in sampled.blocks} == {"fp8"}
    assert {block.moe.backend.activation_dtype for block in narrow_model.blocks} == {"auto"}
    assert addresses(sampled) == addresses(narrow_model)
