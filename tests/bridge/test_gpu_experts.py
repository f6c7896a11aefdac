"""Real `matmul_ogs` and our Triton kernels, against PyTorch and under the memory checker."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge
from bridge.experts.weights import in_checkpoint_order
from tests.support.processes import script
from tests.support.reference import Layer, relative_error, worst_row_error

pytestmark = pytest.mark.gpu


@jax.jit
def gradients(x, ids, gates, experts, d_out):
    _, pull_back = jax.vjp(lambda x, gates, experts: bridge.moe(x, ids, gates, experts), x, gates, experts)
    return pull_back(d_out)


@pytest.mark.parametrize(("experts", "counts"), [(32, (1, 2, 33, 96, 97, 512, 2048)), (128, (8, 256, 1000))])
def test_full_width(experts, counts):
    layer = Layer.seeded(experts, 2880, 2880 if experts == 32 else 320)
    weights = layer.experts()
    for count in counts:
        inputs = layer.inputs(count)
        assert worst_row_error(bridge.moe(*inputs, weights), layer(*inputs)) < 0.01
    restored = in_checkpoint_order(weights)
    for got, want in zip((*restored.gate_up[:2], *restored.down[:2]), layer.packed, strict=True):
        assert np.array_equal(got, want)


@pytest.mark.parametrize(
    "counts",
    [
        [0, 1, 32, 33, 64, 65, 127, 128, 129, 160, 161, 192, 193, 256, 257, 400],  # Tiles of 128, 64 and 32 rows.
        [0, 0, 0, 0, 0, 1, 2, 3, 16, 17, 31, 32, 33, 48, 49, 65] * 2,  # Of 32 and 16.
        [65] * 16,  # Fitted tiles, all of 80 rows.
        [0, 1, 31, 32, 33, 63, 64, 65, 79, 80, 81, 95, 96, 97, 192, 193],  # Fitted tiles of every height.
        [193] * 16,  # As many tall tiles as these pairs can need.
    ],
)
def test_experts_that_end_on_either_side_of_a_tiles_edge(counts):
    layer, generator = Layer.seeded(len(counts)), np.random.default_rng(0)
    weights, (x, _, gates) = layer.experts(), layer.inputs(sum(counts), top_k=1)
    for _ in range(3):  # Each routing is new to the graph that replays it.
        ids = generator.permutation(np.repeat(generator.permutation(len(counts)), counts))[:, None]
        assert worst_row_error(jax.jit(bridge.moe)(x, ids, gates, weights), layer(x, ids, gates)) < 0.01

    d_out = x[::-1].copy()
    d_x, d_gates, d_weights = gradients(x, ids, gates, weights, d_out)
    want_x, want_gates, _, _, *want_biases = layer.gradients(x, ids, gates, d_out)
    assert relative_error(d_x, want_x) < 0.02 and relative_error(d_gates, want_gates) < 0.02
    # A row of a bias is one expert's. One without tokens gets zeros.
    assert worst_row_error(d_weights.gate_up.bias, want_biases[0]) < 0.03
    assert worst_row_error(d_weights.down.bias, want_biases[1]) < 0.03


@pytest.mark.parametrize("count", [5, 300])
def test_the_experts_work_on_xlas_own_buffers_and_allocate_nothing(entries, count):
    layer = Layer.seeded()
    x, ids, gates = map(jnp.asarray, layer.inputs(count))
    experts, call = layer.experts(), jax.jit(bridge.moe)
    call(x, ids, gates, experts).block_until_ready()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    x = x + 1
    y = call(x, ids, gates, experts).block_until_ready()
    arrays = {"x": x, "weight": experts.gate_up.weight, "out": y}
    assert entries[-1] == {name: array.unsafe_buffer_pointer() for name, array in arrays.items()}
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_the_backward_pass_allocates_nothing_in_torch():
    layer = Layer.seeded()
    x, ids, gates = map(jnp.asarray, layer.inputs(300))
    experts = layer.experts()
    jax.block_until_ready(gradients(x, ids, gates, experts, x))

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    jax.block_until_ready(gradients(x + 1, ids, gates, experts, x))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_ogs_refuses_what_it_cannot_run():
    layer = Layer.seeded()
    with pytest.raises(ValueError, match="by bfloat16, not float32"):
        bridge.moe(*layer.inputs(2, dtype=np.float32), layer.experts())
    with pytest.raises(ValueError, match="laid out for the torch backend"):
        bridge.moe(*layer.inputs(2), layer.experts(backend="torch"))
    with pytest.raises(ValueError, match="multiples of 64"):
        Layer.seeded(intermediate=96).experts()


def under_compute_sanitizer(code):
    setup = """
        import jax, numpy as np, bridge
        generator, arrays = np.random.default_rng(0), []
        for outputs in (5760, 2880):
            arrays += [generator.integers(0, 256, (8, outputs, 90, 16), np.uint8), np.full((8, outputs, 90), 120, "u1")]
        x, ids = np.ones((3, 2880), "bfloat16"), np.int32([[0, 1, 2, 7], [-1, 7, -1, -1], [-1] * 4])
        experts = bridge.Experts.mxfp4(*arrays)
    """
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    # With one allocation for each buffer, the checker knows where each ends.
    allocators = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    output = script(setup + code, prefix=sanitizer, **allocators)
    assert "ERROR SUMMARY: 0 errors" in output
    return output


# These reach each of the kernels.
@pytest.mark.parametrize(("count", "dtype"), [(1, "auto"), (9, "auto"), (130, "auto"), (400, "auto"), (130, "fp8")])
def test_compute_sanitizer_finds_nothing(count, dtype):
    if dtype == "fp8" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has the FP8 kernels")
    code = f"""
        from bridge.exchange.base import Identity
        from bridge.experts.autodiff import on_this_rank
        from bridge.experts.layer import MoeBackend

        rows, backend = np.arange({count}) % 3, MoeBackend("ogs", Identity(), activation_dtype="{dtype}")
        out = on_this_rank(backend, x[rows], ids[rows], np.ones((len(rows), 4), "f4"), experts)
        print(np.float32(out).any(axis=1)[:3])
    """
    assert ("[ True]" if count == 1 else "[ True  True False]") in under_compute_sanitizer(code)


def test_compute_sanitizer_finds_nothing_in_the_backward_pass():
    code = """
        from bridge.experts import with_adapters
        from bridge.spec import Adapters, LowRank

        def total(x, adapters):
            return bridge.moe(x, ids, np.ones((3, 4), "f4"), with_adapters(experts, adapters)).sum()

        a = np.full((8, 2880, 3), 1e-3, "bfloat16")
        adapters = Adapters(*(LowRank(a, np.ones((8, 3, outputs), "bfloat16")) for outputs in (5760, 2880)))
        _, (d_x, _) = jax.value_and_grad(total, (0, 1))(x, adapters)
        print(np.float32(d_x).any(axis=1))
    """
    assert "[ True  True False]" in under_compute_sanitizer(code)
