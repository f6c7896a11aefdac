"""Compiling for cards that are not there. Our kernels need only Triton; `matmul_ogs` needs what `make gpu` installs."""

import contextlib
import dataclasses
import importlib.util
import re

import jax.numpy as jnp
import pytest

from bridge.spec import MoeSpec
from bridge.tools.compile_check import TARGETS, compile_layer, token_counts
from jax_moe.cli import main
from jax_moe.tools.doctor import compilation
from tests.support.processes import ROOT

LAYER = MoeSpec(
    tokens=0,
    top_k=4,
    experts=32,
    ranks=1,
    hidden=2880,
    intermediate=2880,
    dtype=jnp.dtype("bfloat16"),
    layout="ogs",
    alpha=1.702,
    limit=7.0,
)

HAS_TRITON_KERNELS = importlib.util.find_spec("triton_kernels") is not None
needs_triton_kernels = pytest.mark.skipif(not HAS_TRITON_KERNELS, reason="needs triton_kernels")


def with_triton_kernels(test):
    return pytest.mark.any_device(needs_triton_kernels(test))


@pytest.fixture
def triton():
    return pytest.importorskip("triton", reason="Triton exists only for Linux")


def own_kernels():
    """The names of the Triton functions that the source launches on a grid."""
    source = "".join(path.read_text() for path in (ROOT / "bridge/kernels").rglob("*.py"))
    functions = re.findall(r"@(?:triton|gluon).jit.*\ndef (\w+)", source)
    return {name for name in functions if re.search(rf"\b{name}\[", source)}


def test_one_size_of_each_of_our_kernels_compiles_for_hopper(triton, monkeypatch):
    from tests.support.without_triton_kernels import stand_ins

    compiled = set()

    def is_skipped(fn, compile, **details):
        """Only a kernel's first launch compiles, and its first with packed weights."""
        kind = (fn.name, "*u8" in compile["signature"].values())
        if kind in compiled or not fn.module.startswith("bridge."):
            return True
        compiled.add(kind)
        return False

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", is_skipped)
    adapted = dataclasses.replace(LAYER, gate_up_rank=16, down_rank=16)
    with contextlib.nullcontext() if HAS_TRITON_KERNELS else stand_ins():
        # A launch with an adapter passes the most branches, so it comes first.
        with_adapter = compile_layer(TARGETS["9.0"], adapted, [1, 4096])
        without = compile_layer(TARGETS["9.0"], LAYER, [512])

    assert {name for name, _ in compiled} == own_kernels()
    assert with_adapter.kernels + without.kernels == len(compiled)


@with_triton_kernels
def test_the_stand_ins_have_the_shapes_of_hoppers_layout():
    from bridge.kernels.family import GpuFamily
    from bridge.kernels.mxfp4.layout import OgsLayout
    from tests.support.without_triton_kernels import hopper_shapes

    for sizes in [(32, 5760, 2880), (32, 2880, 2880)]:
        assert hopper_shapes(*sizes) == OgsLayout(GpuFamily.HOPPER).shapes(*sizes)


@pytest.mark.slow
@needs_triton_kernels
@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0", "10.0", "12.0"])
def test_every_kernel_of_the_published_shapes_compiles_and_fits(capability, capsys):
    assert main(["doctor", "--compile", capability]) == 0, capsys.readouterr().out


@with_triton_kernels
@pytest.mark.parametrize(("capability", "tokens"), [("10.0", 256), ("12.0", 128)])
def test_blackwells_short_tiles_compile(capability, tokens):
    compiled = compile_layer(TARGETS[capability], LAYER, [tokens])
    # Two to sort, two products, and the sum. Backward, three products, SwiGLU, and one for each bias.
    assert compiled.kernels == 5 + 6
    packed_tile = 128 * 128 // 2  # The least that a product can hold.
    assert packed_tile < compiled.most_shared_bytes <= TARGETS[capability].shared_bytes


@with_triton_kernels
@pytest.mark.parametrize(("capability", "rank", "tokens"), [("8.9", 256, 2048), ("10.0", 4, 1)])
def test_adapters_compile(capability, rank, tokens):
    layer = dataclasses.replace(LAYER, gate_up_rank=rank, down_rank=rank, masks_adapters=True)
    assert compile_layer(TARGETS[capability], layer, [tokens]).kernels == 7


@with_triton_kernels
def test_a_kernel_that_does_not_fit_is_reported(monkeypatch, capsys):
    from bridge.kernels import tuning

    options = tuning.matmul_options
    monkeypatch.setattr(tuning, "matmul_options", lambda *args: options(*args) | {"num_stages": 9})
    monkeypatch.setattr(compilation, "token_counts", lambda ranks: [1])

    assert main(["doctor", "--compile", "8.9"]) == 1
    out, err = capsys.readouterr()
    assert "FAILED  20b on 8.9      at 1 tokens, OutOfResources" in out
    assert "these checks failed: 20b on 8.9, 120b on 8.9" in err


@pytest.mark.parametrize(("experts", "ranks"), [(32, 1), (128, 1), (4, 8), (16, 8), (2, 64)])
def test_the_token_counts_reach_every_choice_of_tiles(triton, experts, ranks):
    from bridge.kernels import tuning
    from bridge.kernels.family import GpuFamily

    def choices(counts):
        for count in counts:
            spec = dataclasses.replace(LAYER, tokens=count * ranks, experts=experts, ranks=ranks)
            is_small = tuning.is_small_batch(spec, GpuFamily.HOPPER)
            yield tuning.for_small_batch(spec) if is_small else tuning.tile_heights(spec, GpuFamily.HOPPER)
            yield None if is_small else tuning.for_fp8(spec)

    every_count = [*range(1, 4096), *range(4096, 2**21, 4096)]
    assert set(choices(token_counts(ranks))) == set(choices(every_count))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--compile", "7.5"], "unknown compute capability '7.5': choose among 8.0, 8.9, 9.0, 10.0, 12.0"),
        (["--compile", "--data-parallel-size", "3"], "32 experts do not divide among 3 ranks"),
    ],
)
def test_what_cannot_be_compiled_is_refused(capsys, flags, message):
    assert main(["doctor", *flags]) == 1
    assert message in capsys.readouterr().err
