"""FP8 activations are refused by name wherever they cannot run."""

from types import SimpleNamespace

import jax
import pytest

from bridge.exchange.base import Identity
from bridge.experts.autodiff import on_this_rank
from bridge.experts.layer import MoeBackend
from bridge.kernels import select
from bridge.kernels.family import GpuFamily
from tests.support.reference import Layer

FP8 = MoeBackend("ogs", Identity(), activation_dtype="fp8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": "torch"}, 'moe_activation_dtype="fp8" needs the ogs backend on a Hopper GPU, not the torch'),
        ({"batch_invariant": True}, 'moe_activation_dtype="fp8" cannot go with batch_invariant'),
        ({"activation_dtype": "int8"}, "unknown moe_activation_dtype 'int8': choose auto or fp8"),
    ],
)
def test_a_call_refuses_what_does_not_go_together(changes, message):
    layer = Layer.seeded()
    with pytest.raises(ValueError, match=message):
        on_this_rank(FP8._replace(**changes), *layer.inputs(2), layer.experts())


@pytest.mark.parametrize("family", [GpuFamily.AMPERE, GpuFamily.BLACKWELL])
def test_other_cards_are_refused(monkeypatch, family):
    monkeypatch.setattr(select, "ogs", lambda: SimpleNamespace(family=family))
    with pytest.raises(ValueError, match=f"needs a Hopper GPU, such as an H100, not {family.name.title()}"):
        FP8.check()


def test_a_gradient_is_refused(monkeypatch):
    monkeypatch.setattr(MoeBackend, "check", lambda self: None)  # So that the torch backend can stand for a GPU's.
    layer = Layer.seeded()
    x, *routing = layer.inputs(2)
    experts = layer.experts()
    with pytest.raises(ValueError, match='moe_activation_dtype="fp8" has no gradient'):
        jax.grad(lambda x: on_this_rank(FP8._replace(kernel="torch"), x, *routing, experts).sum())(x)
