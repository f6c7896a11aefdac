"""How a GPU's memory is divided, for the published shapes. Only the number of free bytes is a stand-in."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

from jax_moe.distributed import memory
from jax_moe.engine.options import EngineOptions
from jax_moe.engine.sizing import choose_limits
from jax_moe.tools.weights import seeded

# What an 80 GB card has left beside the weights.
FREE = {"20b": 65_000_000_000, "120b": 16_400_000_000}
# A key and a value of 8 heads of 64 in bfloat16, in half of the layers.
TOKEN_BYTES = {"20b": 12 * 2048, "120b": 18 * 2048}


@pytest.fixture
def limits_for(monkeypatch):
    def limits_for(shape, free=None, mesh=None, batch_invariant=False, screen_bytes=0, **options):
        model = SimpleNamespace(config=seeded.config(shape), dtype=jnp.dtype(jnp.bfloat16), mesh=mesh, blocks=[])
        model.batch_invariant = batch_invariant
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(memory, "free_for_engine", lambda utilization: free or FREE[shape])
            return choose_limits(model, EngineOptions(**options), screen_bytes=screen_bytes)

    return limits_for


def sizes(limits):
    return limits.slots, limits.prompt_tokens


@pytest.mark.parametrize(("shape", "want"), [("20b", (1024, 16384)), ("120b", (256, 8192))])
def test_the_pages_get_most_of_the_memory(limits_for, shape, want):
    limits = limits_for(shape)

    assert sizes(limits) == want
    assert limits.context == 131072
    assert limits.pages * 128 * TOKEN_BYTES[shape] > 0.84 * FREE[shape]
    assert limits.pages * 128 * TOKEN_BYTES[shape] < FREE[shape] - 1e9


@pytest.mark.parametrize(("shape", "has_screen"), [("20b", True), ("120b", False)])
def test_the_heads_screen_takes_its_memory_from_a_large_cache_only(limits_for, shape, has_screen):
    limits = limits_for(shape, screen_bytes=190 * 128 * TOKEN_BYTES["20b"])  # 0.6 GB

    assert limits.screens_head == has_screen
    assert limits_for(shape).pages - limits.pages == 190 * has_screen


def test_a_small_card_runs_fewer_requests_at_once(limits_for):
    assert limits_for("20b", free=1_500_000_000).slots == 16


def test_what_the_user_chose_is_kept(limits_for):
    assert sizes(limits_for("120b", max_num_seqs=400, max_num_batched_tokens=16384)) == (400, 16384)


def test_a_server_takes_short_steps(limits_for):
    assert sizes(limits_for("20b", favours_latency=True)) == (1024, 4096)


def test_the_ranks_of_a_group_choose_alike_whatever_each_has_free(limits_for):
    group = AbstractMesh((8,), ("experts",))
    assert {sizes(limits_for("120b", free, mesh=group)) for free in (10**10, 6 * 10**10)} == {(512, 4096)}


def test_too_little_memory_names_the_options_that_free_some(limits_for):
    with pytest.raises(ValueError, match="lower max_num_seqs"):
        limits_for("120b", 10**9, mesh=AbstractMesh((2,), ("experts",)))


def test_a_rank_keeps_room_for_the_tokens_of_its_whole_group(limits_for):
    options = {"max_num_seqs": 64, "max_num_batched_tokens": 32768, "enable_prefix_caching": False}
    alone, in_group = (limits_for("20b", mesh=mesh, **options) for mesh in (None, AbstractMesh((8,), ("experts",))))

    # Seven more ranks send four pairs a token. A pair has 2880 activations and 2880 results in bfloat16.
    scratch = 7 * 32768 * 4 * 2 * 2880 * 2
    assert (alone.pages - in_group.pages) * 128 * TOKEN_BYTES["20b"] == pytest.approx(scratch, rel=0.01)


def test_the_scratch_of_adapters_on_the_experts_is_in_the_budget(limits_for):
    plain, adapted = (limits_for("20b", max_num_seqs=64, enable_lora=enabled) for enabled in (False, True))

    # Each of a token's four pairs has 5760 more outputs of the first product, and 2880 of the second, in bfloat16.
    scratch = 16384 * 4 * 3 * 2880 * 2
    assert (plain.pages - adapted.pages) * 128 * TOKEN_BYTES["20b"] == pytest.approx(scratch, rel=0.01)


def test_a_replica_chooses_as_a_lone_engine_does(limits_for):
    replicas = AbstractMesh((8, 1), ("groups", "experts"))
    for free in (10**10, 6 * 10**10):
        assert limits_for("120b", free, mesh=replicas) == limits_for("120b", free)


@pytest.mark.parametrize(("utilization", "gigabytes"), [(None, 58), (0.5, 26), (0.95, 58)])
def test_gpu_memory_utilization_is_a_share_of_the_whole_card(monkeypatch, caplog, utilization, gigabytes):
    """JAX has 72 GB of 80, and the weights take 14."""
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 72 * 10**9, "bytes_in_use": 14 * 10**9})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(memory, "gpu_bytes", lambda: 80 * 10**9)

    assert 0.95 * gigabytes < memory.free_for_engine(utilization) / 1e9 <= gigabytes
    assert ("JAX has started with 0.90" in caplog.text) == (utilization == 0.95)


@pytest.mark.parametrize(("gigabytes", "share"), [(16, 0.9), (50, 0.95), (85, 0.97), (150, 0.97)])
def test_an_engine_leaves_cuda_and_torch_what_they_need_of_the_card(monkeypatch, gigabytes, share):
    started_with = []
    monkeypatch.setattr(memory, "first_gpu_bytes", lambda: gigabytes * 10**9)
    monkeypatch.setattr(memory, "_start_jax", started_with.append)
    memory.share_device_with_engine(None)
    assert float(*started_with) == pytest.approx(share)
