"""Real `jax.distributed` jobs. One job runs many checks of `support.ranks`, since starting it is the slow part."""

import copy
import json
import shutil

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import jax_moe
from tests.support.adapters import EVERYWHERE, adapter_gradients, assert_stored, write_adapter
from tests.support.checkpoints import gradients_of, greedy_of, logits_of, routing_of, tokens
from tests.support.processes import forked_job, free_port, job
from tests.support.reference import relative_error

IDS, LENGTHS = tokens(4, 24), [24, 9, 17, 24]
PROMPTS = [tokens(length, seed=length).tolist() for length in (1, 5, 8, 40, 23, 9)]
CHECKS = {
    2: [
        "loopback_only",
        "all_to_all",
        "logits",
        "generate",
        "structured",
        "own_shard_map",
        "independent_calls",
        "large_calls",
        "other_weights",
        "gradients",
        "packed_gradients",
        "adapters",
        "reinforce",
        "doctor",
        "deepep_missing_on_one_rank",
    ],
    4: ["all_to_all:4", "logits_on_one_axis", "generate:4", "restore:4", "groups_by_hosts", "launches:2"],
}


def run(ranks, folder, checks, timeout=600, start=job):
    port = free_port()
    return start(ranks, lambda rank: ["-m", "tests.support.ranks", port, ranks, rank, folder, *checks], timeout=timeout)


def passed(result, *checks):
    _, logs = result
    print(logs[0][-3000:])
    assert all(f"passed {check}\n" in log for log in logs for check in checks), "\n".join(log[-3000:] for log in logs)


def give(folder, **values):
    (folder / "given.json").write_text(json.dumps({"ids": IDS.tolist(), "lengths": LENGTHS} | values, default=str))
    return folder


def write_changed_copies(source, folder):
    """Each differs in its tensor's first value, which for the experts is one that rank 1 does not hold."""
    changes = {
        "none": None,
        "layers.1.qkv": "model.layers.1.self_attn.v_proj.weight",
        "head": "lm_head.weight",
        "layers.0.experts.down_scales": "model.layers.0.mlp.experts.down_proj_scales",
    }
    for name, stored in changes.items():
        path = shutil.copytree(source, folder / f"changed-{name}") / "model.safetensors"
        tensors = load_file(path)
        if stored:
            tensors[stored].flat[0] += 1
        save_file(tensors, path)


@pytest.fixture(scope="module")
def folder(narrow, tmp_path_factory):
    folder, greedy = tmp_path_factory.mktemp("job"), [greedy_of(narrow.oracle, prompt, 20) for prompt in PROMPTS]
    np.save(folder / "logits.npy", logits_of(narrow.oracle, IDS))
    np.savez(folder / "gradients.npz", **gradients_of(narrow.oracle, IDS, LENGTHS))
    adapted = write_adapter(narrow.dense, folder / "adapter", **EVERYWHERE)
    np.savez(folder / "adapter-gradients.npz", **adapter_gradients(adapted, IDS))
    write_changed_copies(narrow.mxfp4, folder)
    replies = {"greedy": greedy, "adapted": greedy_of(adapted, PROMPTS[1], 20)}
    return give(folder, dense=narrow.dense, mxfp4=narrow.mxfp4, prompts=PROMPTS, hosts="aabb", **replies)


@pytest.fixture(scope="module")
def jobs(folder):
    """The two ranks start as a user's do, so each hashes strings in its own way. The four share their imports."""
    return {2: run(2, folder, CHECKS[2]), 4: run(4, folder, CHECKS[4], start=forked_job)}


@pytest.mark.parametrize(("ranks", "check"), [(ranks, check) for ranks, checks in CHECKS.items() for check in checks])
def test_on_the_cpu(jobs, ranks, check):
    passed(jobs[ranks], check)


@pytest.mark.slow
def test_groups_of_every_size_on_two_hosts_equal_one_process(folder):
    names = ("logits", "launches", "gradients", "save", "restore_all")
    checks = ["all_to_all:2", *(f"{name}:{size}" for name in names for size in (1, 2, 4))]
    result = run(4, folder, checks, timeout=1800)
    passed(result, *checks)
    assert result[0] == [0] * 4


def test_every_rank_exits_cleanly(jobs):
    assert [codes for codes, _ in jobs.values()] == [[0] * 2, [0] * 4]


def test_saved_on_two_ranks_and_restored_on_one(jobs, folder):
    want = np.concatenate([np.load(folder / f"saved-{rank}.npy") for rank in range(2)])
    np.testing.assert_allclose(jax_moe.load(folder / "saved")(IDS), want, atol=1e-4)


def test_adapters_on_two_ranks_start_as_on_one_and_get_pefts_gradients(jobs, folder, narrow):
    assert_stored(folder / "adapter-gradients", np.load(folder / "adapter-gradients.npz"))

    model = jax_moe.load(narrow.mxfp4)
    jax_moe.add_lora(model, rngs=nnx.Rngs(0))
    jax_moe.save_adapter(model, folder / "new-adapter-alone")
    assert_stored(folder / "new-adapter", load_file(folder / "new-adapter-alone" / "adapter_model.safetensors"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "more"), [(2, ["independent_calls", "all_to_all", "deepep_padded", "deepep_as_across_nodes"]), (4, [])]
)
@pytest.mark.usefixtures("deepep")
def test_the_contract_with_real_deepep(tmp_path, ranks, more):
    result = run(ranks, give(tmp_path), ["deepep", *more])
    passed(result, "deepep", *more)
    assert result[0] == [0] * ranks


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_two_groups_keep_the_contract_with_real_deepep(tmp_path):
    result = run(4, give(tmp_path), ["deepep:2"])
    passed(result, "deepep:2")
    assert result[0] == [0] * 4


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_two_groups_decode_through_deepep_without_python(wide, tmp_path):
    result = run(4, give(tmp_path, wide=wide, prompts=PROMPTS), ["launches:2"])
    passed(result, "launches:2")
    assert result[0] == [0] * 4


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_full_width_replays_through_deepep(wide, tmp_path):
    model = jax_moe.load(wide)
    logits = np.array(model(IDS)[..., :4096])
    np.save(tmp_path / "logits.npy", logits)
    # Bfloat16's noise: how far one rank is from itself when its experts are summed by other kernels.
    noise = relative_error(jax_moe.load(wide, backend="torch")(IDS)[..., :4096], logits)
    passed(run(2, give(tmp_path, wide=wide, noise=2 * float(noise)), ["replay"]), "replay")


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_the_sampler_equals_the_trainer_through_deepep(wide, tmp_path):
    passed(run(2, give(tmp_path, wide=wide), ["same_bits"]), "same_bits")


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_each_ranks_gradients_through_deepep(narrow, tmp_path):
    rounded, noise = copy.deepcopy(narrow.oracle).to(torch.bfloat16).float(), 0.08
    np.save(tmp_path / "routing.npy", routing_of(rounded, IDS))
    for rank in range(2):
        rows = slice(2 * rank, 2 * rank + 2)
        np.savez(tmp_path / f"gradients-{rank}.npz", **gradients_of(rounded, IDS[rows], LENGTHS[rows]))
    checks = ["own_gradients", "late_rank"]
    passed(run(2, give(tmp_path, mxfp4=narrow.mxfp4, noise=noise), checks), *checks)


@pytest.mark.gpu
def test_all_to_all_over_nccl_can_be_captured():
    """One rank, which is all that NCCL allows on one card."""
    code = """
import torch, torch.distributed as dist, jax, numpy as np, os
from bridge.exchange.all_to_all import AllToAll
from bridge.experts import MoeBackend, on_this_rank
from tests.support.reference import Layer, worst_row_error
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
exchange, layer, entries = AllToAll(dist.group.WORLD, torch.device("cuda")), Layer.seeded(), []
dispatch = exchange.dispatch
exchange.dispatch = lambda *args: entries.append(1) or dispatch(*args)
def chain(y, x, ids, gates, experts):
    for _ in range(4):
        y = on_this_rank(MoeBackend("ogs", exchange), x + 0 * y, ids, gates, experts)
    return y
inputs, step = layer.inputs(8), jax.jit(chain, donate_argnums=0)
operands, y = jax.device_put((*inputs, layer.experts())), jax.numpy.asarray(inputs[0])
for count in range(20):
    entries.clear()
    y = step(y, *operands).block_until_ready()
print("result", len(entries), worst_row_error(y, layer(*inputs)) < 0.01, flush=True)
"""
    codes, logs = job(1, lambda rank: ["-c", code], timeout=100)
    assert "result 0 True" in logs[0] and codes == [0], logs[0][-3000:]


def test_a_mesh_that_cannot_work(narrow):
    with pytest.raises(ValueError, match="must have one axis"):
        jax_moe.load(narrow.dense, mesh=jax.make_mesh((1, 1, 1), ("data", "tensor", "experts")))
    code = f"import jax, jax_moe; jax_moe.load('{narrow.dense}', mesh=jax.make_mesh((2,), ('x',)))"
    _, logs = job(1, lambda rank: ["-c", code], lambda rank: {"JAX_NUM_CPU_DEVICES": "2"})
    assert "start one process for each GPU" in logs[0]


@pytest.mark.parametrize(
    ("hosts", "experts", "dtype", "reason"),
    [
        ("aaa", 8, "bfloat16", "does not take 3 ranks"),
        ("aabb", 8, "bfloat16", "8 consecutive ranks"),
        ("ab" * 8, 8, "bfloat16", "8 consecutive ranks"),
        ("aa", 8, "float32", "moves bfloat16"),
        ("aa", 128, "bfloat16", ""),
        ("a" * 8 + "b" * 8, 64, "bfloat16", ""),
        ("a" * 8 + "b" * 8, 65, "bfloat16", "up to 64 experts"),
    ],
)
def test_where_deepep_applies(hosts, experts, dtype, reason):
    from bridge.exchange.deepep import unsupported_reason

    found = unsupported_reason(hosts, experts, 2880, dtype)
    assert reason in found if reason else found is None
