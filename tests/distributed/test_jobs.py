"""How jobs start, and how they end when something goes wrong."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from safetensors.torch import load_file, save_file

from bridge.exchange import group
from jax_moe.cli import main
from jax_moe.cli.launcher import _supervise
from jax_moe.tools.doctor import cluster, findings
from tests.support.checkpoints import RETURN, copy, greedy_of, tokens
from tests.support.processes import ROOT, environment, forked_job, free_port, job, noise, on_loopback, python, slurm

ENGINE = ["--max-num-seqs", "1", "--max-model-len", "128", "--temperature", "0"]
if os.environ.get("JAX_PLATFORMS") == "cpu":  # Every rank traces each shape of step, and these tests need few.
    ENGINE += ["--max-num-batched-tokens", "4"]
REPORT = "print('ready', mesh.size, jax.process_index(), everyone().all_gather(jax.process_index()), flush=True)"
START = "import jax, jax_moe, sys, torch.distributed as dist\nfrom jax_moe.distributed.ranks import everyone\n"


# Torch's TCPStore asks DNS about its peer, so a file stands in for it here. This checks where the ranks would connect.
APART = """import os, socket
os.getpid = lambda: 0  # As on another host, the others find no such process.
def connect(host, port, size, is_master, master_listen_fd):
    socket.create_connection((host, port))
    print("over TCP")
    return dist.FileStore(sys.argv[1], size)
dist.TCPStore = connect
"""
START_TORCH = "dist.init_process_group('gloo', f'file://{sys.argv[1]}', world_size=2, rank=%d)"


def ways_to_start(port, rank):
    explicit, found = f"'127.0.0.1:{port}', 2, {rank}", "mesh = jax_moe.distributed.initialize()"
    ompi = {"MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "COMM_WORLD_SIZE": 2, "COMM_WORLD_RANK": rank}
    ompi |= {"COMM_WORLD_LOCAL_RANK": rank}
    local = on_loopback(port)
    torchrun = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "RANK": rank,
        "WORLD_SIZE": 2,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return {
        "slurm": (found, slurm(port, rank)),
        "open mpi": (found, local | {f"OMPI_{name}": value for name, value in ompi.items()}),
        "jax first": (f"jax.distributed.initialize({explicit}); jax.devices(); {found}", local),
        "torch first": (f"{START_TORCH % rank}; {found}", torchrun),
        "on two hosts": (APART + found, slurm(port, rank)),
    }


@pytest.mark.parametrize("way", ways_to_start(0, 0))
def test_ways_to_start(way, tmp_path):
    port = free_port()
    codes, logs = forked_job(
        2,
        lambda rank: ["-c", f"{START}{ways_to_start(port, rank)[way][0]}\n{REPORT}", tmp_path / "store"],
        lambda rank: {name: str(value) for name, value in ways_to_start(port, rank)[way][1].items()},
    )
    assert codes == [0, 0] and all(f"ready 2 {rank} [0, 1]" in log for rank, log in enumerate(logs)), logs
    assert all(("over TCP" in log) == (way == "on two hosts") for log in logs)
    assert not any("c10d" in log for log in logs), logs


class Started(Exception):
    """Ends a start before JAX's backend is needed."""


OPEN_MPI = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
SECOND_OF_TWO = ("127.0.0.1:1", 2, 1)
# Rank 1's variables, its arguments, how many GPUs it sees, and the one that it should take.
PLACES = {
    "inside one SLURM task": (slurm(1, 0), SECOND_OF_TWO, 2, "1"),
    "inside one Open MPI process": (OPEN_MPI, SECOND_OF_TWO, 2, "1"),
    "inside a Kubernetes pod": ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, SECOND_OF_TWO, 2, "1"),
    "a SLURM task of its own": (slurm(1, 1), (), 2, "1"),
    "more SLURM tasks than GPUs": (slurm(1, 1), (), 1, "0"),
    "chosen by an argument": (slurm(1, 1), (None, None, None, [3]), 4, "3"),
    "chosen by a variable": (slurm(1, 0) | {"JAX_LOCAL_DEVICE_IDS": "3"}, SECOND_OF_TWO, 4, "3"),
}


def gpus_taken():
    """JAX's own start-up runs, up to its first connection."""
    import jax
    from jax._src import distributed as jax_distributed

    from jax_moe import distributed

    jax.config.update("jax_platforms", "cuda")
    for variables, arguments, gpus, _ in PLACES.values():
        jax.config.update("jax_cuda_visible_devices", "all")
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(jax_distributed, "_jax"),
            mock.patch.object(jax_distributed, "global_state", jax_distributed.State()),
            mock.patch.object(distributed.memory, "share_device"),
            mock.patch.object(jax, "devices", side_effect=Started),
            mock.patch.multiple(distributed, gpu_count=mock.Mock(return_value=gpus), card_uuid=str),
            mock.patch.multiple(distributed.rendezvous, rank=lambda: 1, share=lambda _, own: [own, own]),
            pytest.raises(Started),
        ):
            distributed.initialize(*arguments)
        print(jax.config.values["jax_cuda_visible_devices"])


def test_each_rank_takes_its_own_gpu_whatever_cluster_it_is_in():
    result = python("-c", "from tests.distributed.test_jobs import gpus_taken; gpus_taken()")
    assert result.stdout.split() == [gpu for *_, gpu in PLACES.values()], result.stderr
    assert "Kubernetes" not in result.stderr


@pytest.mark.parametrize(
    ("culprit", "fault", "message"),
    [
        (1, "raise KeyError('boom')", "rank 1 failed: 'boom'"),
        (1, "import os; os.kill(os.getpid(), 9)", "rank 1 died"),
        (1, "sys.exit(3)", "rank 1 has exited"),
        (0, "raise KeyError('boom')", "rank 0 failed: 'boom'"),
    ],
)
def test_one_rank_ends_the_job_and_is_named(culprit, fault, message):
    port = free_port()

    def code(rank):
        then = fault if rank == culprit else "everyone().all_max(1)"
        return ["-c", f"{START}jax_moe.distributed.initialize('127.0.0.1:{port}', 2, {rank})\n{then}"]

    codes, logs = forked_job(2, code, timeout=90)
    assert None not in codes and 0 not in codes, logs
    assert f"jax-moe: error: {message}" in logs[0]


@pytest.mark.any_device
@pytest.mark.usefixtures("deepep")
def test_ranks_that_were_started_differently(narrow, tmp_path):
    other = copy(narrow.mxfp4, tmp_path / "other") / "model.safetensors"
    tensors, port = load_file(other), free_port()
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2}, other)

    def code(rank):
        return f"""{START}mesh = jax_moe.distributed.initialize('127.0.0.1:{port}', 2, {rank})
for source, slots in {[([str(narrow.mxfp4), str(other.parent)][rank], 1), (str(narrow.mxfp4), 1 + rank)]}:
    try:
        jax_moe.LLM(source, mesh=mesh, max_num_seqs=slots)
    except ValueError as error:
        print(error)"""

    _, logs = forked_job(2, lambda rank: ["-c", code(rank)], timeout=90)
    for log in logs:
        assert "rank 1 has another model: its checksum of norm is" in log
        assert "rank 1 has other limits: its max_num_seqs is 2, rank 0's is 1" in log


@pytest.fixture
def command(narrow, tmp_path):
    def make(prompts, max_tokens):
        lines = [{"prompt_token_ids": ids, "max_tokens": count} for ids, count in zip(prompts, max_tokens, strict=True)]
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return ["-m", "jax_moe", "generate", "--model", narrow.mxfp4, *ENGINE, "--input", tmp_path / "in.jsonl"]

    return make


def test_results_come_back_in_input_order(command, narrow):
    prompts, counts = [tokens(length, seed=length).tolist() for length in range(1, 15)], range(15, 1, -1)
    result = python(*command(prompts, counts), "--json", "--data-parallel-size", 2)
    assert result.returncode == 0, result.stderr
    assert not noise(result.stderr)
    want = [greedy_of(narrow.oracle, *pair) for pair in zip(prompts, counts, strict=True)]
    want = [ids[: ids.index(RETURN) + 1] if RETURN in ids else ids for ids in want]
    assert [json.loads(line)["token_ids"] for line in result.stdout.splitlines()] == want


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_healthy_run_on_a_gpu_is_quiet(request, command, ranks):
    if ranks > 1:
        request.getfixturevalue("deepep")
    result = python(*command([[1, 2, 3]], [8]), "--json", "--data-parallel-size", ranks, XLA_FLAGS=None)
    assert result.returncode == 0, result.stderr
    assert not [line for line in noise(result.stderr) if "they take turns" not in line]


def test_experts_that_do_not_divide(command):
    result = python(*command([[1]], [1]), "--data-parallel-size", 3)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("8 experts do not divide among 3 ranks") == 1 and "Traceback" not in result.stderr


@pytest.mark.any_device
@pytest.mark.parametrize("victim", ["--process-id=0", "--process-id=1", "ctrl-c"])
@pytest.mark.usefixtures("deepep")
def test_a_job_that_is_cut_short(command, tmp_path, victim):
    out = tmp_path / "out.jsonl"
    args = [*command([[i % 200] for i in range(2000)], [30] * 2000), "--output", out, "--data-parallel-size", "2"]
    # A shell's background jobs, such as a CI run, inherit an ignored Ctrl-C.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *args], env=environment(), text=True, **options) as launcher:
        try:
            while launcher.poll() is None and not (out.exists() and out.stat().st_size):
                time.sleep(0.02)
            assert launcher.returncode is None, launcher.stderr.read()

            ranks = psutil.Process(launcher.pid).children()
            listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"}
            if victim == "ctrl-c":
                launcher.send_signal(signal.SIGINT)
            else:
                next(rank for rank in ranks if victim in rank.cmdline()).kill()
            _, errors = launcher.communicate(timeout=60)
        finally:
            launcher.kill()
    assert launcher.returncode == (130 if victim == "ctrl-c" else 1)
    assert victim == "ctrl-c" or f"jax-moe: error: rank {victim[-1]} " in errors
    assert not any(rank.is_running() for rank in ranks)
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert json.loads(out.read_text().splitlines()[0])["token_ids"]


def test_rank_0_is_named_if_it_is_killed_but_another_rank_goes_first():
    """A killed process closes its sockets at once, but can take seconds to let go of its GPU."""
    scripts = ["sleep 0.5; kill -9 $$", "exit 1"]
    with pytest.raises(RuntimeError, match="rank 0 was killed by SIGKILL"):
        _supervise([subprocess.Popen(["sh", "-c", script]) for script in scripts])


def on_two_hosts(*arguments):
    """The command of each of four ranks."""
    port = free_port()

    def of(rank):
        code = f"import socket; socket.gethostname = lambda: 'host-{rank // 2}'; import jax_moe.__main__"
        return ["-c", code, *arguments, f"--coordinator-address=127.0.0.1:{port}", "-dp=4", f"--process-id={rank}"]

    return of


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--expert-parallel-size=1"], ["--expert-parallel-size=4"]], ids=str)
def test_one_generate_drives_every_group_of_two_hosts(command, narrow, tmp_path, flags):
    prompts, counts = [tokens(length, seed=length).tolist() for length in range(1, 15)], range(15, 1, -1)
    codes, logs = job(4, on_two_hosts(*command(prompts, counts)[2:], "--output", tmp_path / "out.jsonl", *flags))
    assert codes == [0] * 4, logs
    assert ("there are 2 groups of 2" in logs[0]) == (not flags)

    want = [greedy_of(narrow.oracle, *pair) for pair in zip(prompts, counts, strict=True)]
    want = [ids[: ids.index(RETURN) + 1] if RETURN in ids else ids for ids in want]
    assert [json.loads(line)["token_ids"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == want


@pytest.mark.slow
def test_a_killed_rank_ends_the_other_group_too(command, tmp_path):
    out = tmp_path / "out.jsonl"
    arguments = on_two_hosts(*command([[i % 200] for i in range(2000)], [30] * 2000)[2:], "--output", out)

    with ThreadPoolExecutor() as pool:
        ended = pool.submit(job, 4, arguments)
        while not ended.done() and not (out.exists() and out.stat().st_size):
            time.sleep(0.02)
        next(rank for rank in psutil.Process().children() if "--process-id=3" in rank.cmdline()).kill()
        codes, logs = ended.result(60)
    assert codes == [1, 1, 1, -signal.SIGKILL], logs
    assert "jax-moe: error: rank 3 died" in logs[0] and "jax-moe: error: rank 3 died" in logs[2]


@pytest.mark.slow
def test_the_doctor_on_two_hosts():
    codes, logs = job(4, on_two_hosts("doctor"))
    assert codes == [0] * 4, logs
    assert "ranks: 4, hosts: 2, ranks in a group: 2" in logs[0] and "rows of each rank equal NumPy's" in logs[0]


@pytest.mark.gpu
@pytest.mark.usefixtures("deepep")
def test_the_doctor_on_two_ranks_of_one_card():
    result = python("-m", "jax_moe", "doctor", "-dp=2", CUDA_VISIBLE_DEVICES="0")
    print(result.stdout)
    assert result.stderr.endswith("these checks failed: cards\n") and result.returncode == 1, result.stderr[-3000:]
    assert "DeepEP, for 64 experts" in result.stdout and "the graph replays without Python" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("generate --model=m Hi -dp=4 --expert-parallel-size=3", "3 must divide --data-parallel-size, which is 4"),
        ("serve m --expert-parallel-size=2", "2 must divide --data-parallel-size, which is 1"),
        ("doctor -dp=2 --expert-parallel-size=0", "must be at least 1, not 0"),
        ("bench ranks", "needs --data-parallel-size 2 or more"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(capsys, flags, message):
    assert main(flags.split()) == 1
    assert message in capsys.readouterr().err


def test_the_doctor_names_the_ranks_without_a_card_of_their_own(monkeypatch):
    def cards(*uuids):
        no = [False] * len(uuids)
        monkeypatch.setattr(group, "world", lambda: group.World(["host"] * len(uuids), uuids, no, no))
        return " ".join(findings.finding("cards", cluster.cards)[1:])

    assert cards("a", "b", "c") == "ok each of the 3 ranks has its own"
    assert cards("a", "b", "a").startswith("FAILED ranks 0, 2 share GPUs")
    assert cards("a", "", "c").startswith("FAILED there is no GPU for rank 1")


@pytest.mark.slow
def test_the_benchmarks_of_ranks():
    sizes = ["--requests=4", "--input-tokens=8", "--output-tokens=200"]
    result = python("-m", "jax_moe", "bench", "ranks", "-dp=2", "--json", *sizes)
    agreement, *streaming = map(json.loads, result.stdout.splitlines())
    assert agreement["processes"] == 2 and agreement["median_us"] > 0
    assert len(streaming) == 3 and all(0 < row["tok_per_s"] <= row["offered_tok_per_s"] for row in streaming)


def test_the_example(narrow):
    port = free_port()
    codes, logs = forked_job(
        2, lambda rank: [ROOT / "examples/multi_process.py", narrow.dense, f"127.0.0.1:{port}", 2, rank]
    )
    assert codes == [0, 0] and all(f"rank {rank}: " in log for rank, log in enumerate(logs)), logs


@pytest.mark.slow
def test_the_benchmarks_of_the_exchange_and_of_the_engine_start_their_own_ranks():
    result = python("-m", "jax_moe", "bench", "exchange", "--tokens=8", "--json", "-dp=2")
    row = json.loads(result.stdout)
    assert (row["exchange"], row["ranks"], row["tokens_per_rank"]) == ("all_to_all", 2, 8)

    sizes = ["--max-num-seqs=1", "--max-model-len=128"]
    result = python("-m", "jax_moe", "bench", "engine", "--cases=first-token-100", "--json", "-dp=2", *sizes)
    assert [json.loads(line).get("ranks") for line in result.stdout.splitlines()] == [None, 1, None, 2]
