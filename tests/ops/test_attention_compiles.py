"""Attention's kernels compile and fit. This needs Triton, but no GPU."""

import dataclasses
from unittest import mock

import jax.numpy as jnp
import pytest

from bridge.tools.compile_check import TARGETS
from jax_moe.tools.weights import seeded
from tests.support.processes import script

pytest.importorskip("triton", reason="Triton exists only for Linux")
from jax_moe.ops.invariant import norm
from jax_moe.ops.launch import Launcher
from jax_moe.tools.doctor.jax_kernels import compile_attention, compile_invariant

GPT_OSS = seeded.config("20b")


def test_one_size_of_each_kernel_compiles_for_hopper():
    shared_bytes = compile_attention(90, dataclasses.replace(GPT_OSS, windows=(None,)), counts=[4096])
    # One to store, two to attend with a cache and without, one to merge, and two for the gradients.
    assert len(shared_bytes) == 6
    assert 2 * 128 * 64 * 2 <= max(shared_bytes) <= TARGETS["9.0"].shared_bytes


def test_one_size_of_each_batch_invariant_kernel_compiles_for_hopper():
    shared_bytes = compile_invariant(90, GPT_OSS, counts=[2048])
    assert len(shared_bytes) == 6  # Four products, the norm and the router.
    assert 2 * 128 * 64 * 2 <= max(shared_bytes) <= TARGETS["9.0"].shared_bytes


def test_a_kernel_has_no_paths_and_compiles_without_changing_the_environment(monkeypatch, tmp_path):
    """Other threads start programs meanwhile, which read the environment without a lock."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with mock.patch("os.putenv") as putenv, mock.patch("os.unsetenv") as unsetenv:
        compiled = Launcher(90).compile(norm.call(jnp.zeros((1, 64)), jnp.zeros(64), 1e-5))
    assert not putenv.called and not unsetenv.called
    assert "norm_rows" in compiled.asm["ptx"] and "norm.py" not in compiled.asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
@pytest.mark.parametrize(("heads", "head_dim"), [(64, 64), (16, 64), (32, 128)], ids=["gpt-oss", "granite", "llama"])
def test_every_kernel_compiles_and_fits(capability, heads, head_dim):
    config = dataclasses.replace(GPT_OSS, num_heads=heads, head_dim=head_dim)
    number = round(10 * float(capability))
    shared_bytes = compile_attention(number, config) + compile_attention(number, config, batch_invariant=True)
    shared_bytes += compile_invariant(number, config)
    assert 0 < max(shared_bytes) <= TARGETS[capability].shared_bytes


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing():
    """Every kernel and every size of tile, each with a request that ends in the pool's last page.

    JAX stays on the CPU, which the checker need not watch, and each argument gets an allocation of its own.
    """
    code = """
        import dataclasses, jax, jax.numpy as jnp, numpy as np
        from bridge.spec import LowRank
        from jax_moe.ops import attention, dense, screen
        from jax_moe.ops.attention.batch import Batch, PageTables
        from jax_moe.ops.attention.cache import empty_pool
        from jax_moe.ops.attention.kernels import TritonAttention
        from jax_moe.ops.invariant import InvariantKernels
        from jax_moe.tools.weights import seeded
        from tests.support.launchers import ThroughTorch

        config, launcher = dataclasses.replace(seeded.config("small"), context_length=2304), ThroughTorch(90)
        x = np.random.default_rng(0).standard_normal((1031, sum(config.qkv_sizes))).astype("bfloat16")

        def attend(qkv, window, page_size, invariant=False, dtype="bfloat16"):
            tokens = len(qkv)
            count, pages = min(tokens, 20 if page_size else 150), 2304 // (page_size or 2304)
            table = jnp.arange(pages)[None]
            tables = PageTables(table, table, jnp.array([0])) if page_size else None
            position = jnp.array([2294 - count if page_size else 0])
            batch = Batch.of(tokens, jnp.array([tokens - count]), jnp.array([count]), position, tables)
            pool = empty_pool(config, dtype, pages, page_size) if page_size else None
            step = attention.prepare(TritonAttention(launcher, invariant), config, window, batch, pool)
            return attention.attend(qkv, jnp.zeros(config.num_heads), pool, step)[0].astype(jnp.float32).sum()

        def share(qkv):
            table = jnp.tile(jnp.arange(18), (len(qkv), 1))
            tables = PageTables(table, table, jnp.arange(len(qkv)))
            batch = Batch.of_rows(1, jnp.ones(len(qkv), int), 2303 - jnp.arange(len(qkv)), tables)
            pool = empty_pool(config, "bfloat16", 18, 128)
            step = attention.prepare(TritonAttention(launcher), config, None, batch, pool)
            return attention.attend(qkv, jnp.zeros(config.num_heads), pool, step)[0].astype(jnp.float32).sum()

        def others(x):
            kernels = InvariantKernels(launcher)
            logits = kernels.norm_linear(x, dense.NormWeights(x[0], 1e-5), dense.LinearWeights(x[:37], x[0, :37]))
            adapted = kernels.adapt(x[:, :301], x, LowRank(x[:3].T, x[:3, :301]), None)
            return kernels.choose(logits.astype("float32"), x[:, 0] > 0, 4).gates.sum() + adapted.sum()

        def screened(x):
            return screen.surviving_logits(screen.make(x, launcher), x, x[:3], None).max()

        cases = [(1, None, 128), (33, None, 16), (1031, None, 128), (1, 128, 128), (33, 128, 128)]
        cases += [(33, None, 128, True), (1031, None, 128, True), (65, None, 128, False, "float8_e4m3fn")]
        results = [jax.jit(attend, static_argnums=range(1, 5))(x[:tokens], *rest) for tokens, *rest in cases]
        results += [jax.jit(jax.grad(attend), static_argnums=(1, 2))(x[:171], each, None).sum() for each in (None, 128)]
        results += [jax.jit(share)(x[:19]), jax.jit(screened)(x)]
        print("finite:", np.isfinite(np.float32([*results, jax.jit(others)(x[:171])])).all())
    """
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    output = script(code, prefix=sanitizer, JAX_PLATFORMS="cpu", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ERROR SUMMARY: 0 errors" in output and "finite: True" in output
