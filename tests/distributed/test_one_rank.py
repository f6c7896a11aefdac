"""The parts of `bench one-rank` on which its ratio rests."""

import numpy as np

from bridge.experts import MoeBackend, on_this_rank
from bridge.spec import Routed
from bridge.tools.kernel_trace import Kernel
from bridge.tools.other_ranks import SuppliedRows
from jax_moe.tools.bench.one_rank import busy_us
from tests.support.reference import Layer


def test_kernels_that_overlap_count_once_and_gaps_not_at_all():
    spans = [(0, 10), (2, 3), (8, 4), (20, 5)]
    assert busy_us([Kernel(start, duration, "a kernel") for start, duration in spans]) == 17


def test_the_rank_computes_its_own_experts_for_every_ranks_rows(monkeypatch):
    layer = Layer.seeded()
    x, ids, gates = layer.inputs(12, dtype=np.float32)
    ids = np.int32(ids + 4)  # Those from 8 on are another rank's.
    exchange = SuppliedRows(3, Routed(x[4:], ids[4:], np.float32(gates[4:])), "float32")

    computed = []
    combine = exchange.combine

    def spy(delivery, out):
        computed.append(delivery.results.numpy().copy())
        return combine(delivery, out)

    monkeypatch.setattr(exchange, "combine", spy)
    own = on_this_rank(MoeBackend("torch", exchange), x[:4], ids[:4], gates[:4], layer.experts("dense", np.float32))

    want = layer(x, np.where(ids < 8, ids, -1), gates)
    np.testing.assert_allclose(own, want[:4], atol=1e-4)
    np.testing.assert_allclose(computed[0], want, atol=1e-4)
