"""The paths that other cards take, forced on this one, against float32 PyTorch.

Only Blackwell's own instructions for MXFP4 cannot be forced: `test_compile_check.py` compiles those.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge
from bridge.experts.weights import in_checkpoint_order
from bridge.interop import card
from bridge.kernels import select
from bridge.kernels.family import GpuFamily
from bridge.tools.compile_check import TARGETS
from tests.support.reference import Layer, relative_error, worst_row_error

pytestmark = pytest.mark.gpu

# No tile divides either side, as in the published models.
HIDDEN, INTERMEDIATE = 2880, 320


@pytest.fixture
def force(monkeypatch):
    """Call it with a family, and the bridge takes this card for one of those."""
    if card().capability != (9, 0):
        pytest.skip("only Hopper can run the other cards' paths")
    from bridge.kernels.ogs import OgsKernel

    def force(family):
        kernel = OgsKernel(family)
        monkeypatch.setattr(select, "ogs", lambda: kernel)
        jax.clear_caches()
        return kernel

    yield force
    jax.clear_caches()


@pytest.fixture
def compiled(monkeypatch):
    """What Triton says of each `matmul_ogs` kernel that it compiles, or finds on disk."""
    import triton

    seen = []

    def listen(metadata, **_):
        if "matmul_ogs" in metadata["name"]:
            seen.append(metadata)

    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    return seen


def check_tile_heights(layer, weights, heights):
    experts = len(layer.matrices[0])
    for height in heights:
        x, ids, gates = layer.inputs(height * experts // 7)  # Its tiles have that height.
        ids[1] = -1
        ids[2, 1:] = -1
        ids[3:, 0] = 0  # This expert fills several tiles.
        assert worst_row_error(jax.jit(bridge.moe)(x, ids, gates, weights), layer(x, ids, gates)) < 0.01, height


# Triton's cache in memory does not know the architecture, so each case has a number of experts of its own.
@pytest.mark.parametrize(
    ("capability", "kind", "experts", "heights"),
    [("8.0", "mxfp4", 9, (16, 32, 64, 128)), ("8.9", "mxfp4", 10, (16, 128)), ("8.9", "dense", 11, (16, 128))],
)
def test_ampere_and_ada(force, compiled, monkeypatch, capability, kind, experts, heights):
    """Their layout, their tiles for their shared memory, and their instructions, assembled for this card."""
    import triton
    from triton_kernels.matmul_ogs_details.opt_flags_details import opt_flags_nvidia

    force(GpuFamily.AMPERE)
    target = TARGETS[capability]
    architecture = "sm" + capability.replace(".", "")
    properties = SimpleNamespace(shared_memory_per_block_optin=target.shared_bytes)
    smaller_card = SimpleNamespace(cuda=SimpleNamespace(get_device_properties=lambda device: properties))
    monkeypatch.setattr(opt_flags_nvidia, "torch", smaller_card)

    layer = Layer.seeded(experts, HIDDEN, INTERMEDIATE)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.override_arch = architecture
        check_tile_heights(layer, layer.experts(kind), heights)

    assert len(compiled) == 2 * len(heights)
    assert {kernel["arch"] for kernel in compiled} == {architecture}
    assert max(kernel["shared"] for kernel in compiled) <= target.shared_bytes


def test_blackwells_persistent_kernel_reads_our_routing(force, compiled, monkeypatch):
    """On dense weights, since Hopper has no persistent kernel for MXFP4."""
    from bridge.kernels import tuning

    force(GpuFamily.BLACKWELL)
    options = tuning.matmul_options
    monkeypatch.setattr(tuning, "matmul_options", lambda *args: options(*args) | {"is_persistent": True})

    layer = Layer.seeded(12, HIDDEN, INTERMEDIATE)
    check_tile_heights(layer, layer.experts("dense"), (16, 128))
    assert [kernel["name"].startswith("_p_matmul_ogs") for kernel in compiled] == [True] * 4


@pytest.mark.parametrize("family", [GpuFamily.AMPERE, GpuFamily.BLACKWELL])
def test_a_layout_gives_its_weights_back(force, family):
    kernel = force(family)
    layer = Layer.seeded(5, HIDDEN, INTERMEDIATE)
    weights = layer.experts()

    restored = in_checkpoint_order(weights)
    for got, want in zip((*restored.gate_up[:2], *restored.down[:2]), layer.packed, strict=True):
        assert np.array_equal(got, want)

    # As the backward pass reads them.
    for projection, want in zip((weights.gate_up, weights.down), layer.matrices, strict=True):
        values, scales = (torch.tensor(np.asarray(array), device="cuda") for array in projection[:2])
        unpacked = torch.empty(want.mT.shape, device="cuda")
        kernel.layout.unpack(unpacked, values, scales)
        assert torch.equal(unpacked.mT, want)


def test_gradients_on_amperes_layout(force):
    force(GpuFamily.AMPERE)
    layer = Layer.seeded()
    weights = layer.experts()
    x, ids, gates = layer.inputs(20)
    d_out, _, _ = layer.inputs(20, seed=1)

    _, pull_back = jax.vjp(lambda x, gates: bridge.moe(x, ids, gates, weights), jnp.asarray(x), jnp.asarray(gates))
    for got, want in zip(pull_back(jnp.asarray(d_out)), layer.gradients(x, ids, gates, d_out)[:2], strict=True):
        assert relative_error(got, want) < 0.03
