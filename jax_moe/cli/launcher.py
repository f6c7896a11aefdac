"""Running a subcommand on several ranks: starting local processes, or being one process of a job."""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from jax_moe.cli import flags
from jax_moe.cli.spellings import split_at_end_of_flags

if TYPE_CHECKING:
    from jax.sharding import Mesh

MAX_RANKS = 1024
_PARTING_SECONDS = 5  # After one rank has failed, for the others to say why and go.
_POLL_SECONDS = 0.05
_SET_PARENT_DEATH_SIGNAL = 1  # An option of Linux's prctl.
_STDOUT = 1
_STDERR = 2


def add_flags(parser: argparse.ArgumentParser, chooses_exchange: bool = True) -> None:
    group = parser.add_argument_group("several ranks")
    group.add_argument("--data-parallel-size", "-dp", type=int, metavar="R", help="ranks in the job; default: 1")
    group.add_argument(
        "--expert-parallel-size",
        type=int,
        metavar="G",
        help="ranks in a group, which holds all the experts; default: those of one host if the model fits, or else all",
    )
    if chooses_exchange:
        exchanges = ("auto", "deepep", "all_to_all")
        group.add_argument("--exchange", choices=exchanges, default="auto", help="moves the tokens")
    group.add_argument(
        "--coordinator-address",
        metavar="HOST:PORT",
        help='be one rank of a job, instead of starting R here; "auto" asks SLURM or Open MPI',
    )
    group.add_argument("--process-id", type=int, metavar="I", help="this rank, from 0; rank 0 runs on HOST")


def local_ranks(args: argparse.Namespace) -> int:
    """Check the flags, and return how many ranks to start here. With 1, this process does the work itself."""
    size = args.data_parallel_size
    if size is not None and not 1 <= size <= MAX_RANKS:
        raise ValueError(f"--data-parallel-size must be from 1 to {MAX_RANKS}, not {size}")

    group_size = args.expert_parallel_size
    if group_size is not None and group_size < 1:
        raise ValueError(f"--expert-parallel-size must be at least 1, not {group_size}")

    address = args.coordinator_address
    if group_size and (size or address is None) and (size or 1) % group_size:
        raise ValueError(f"--expert-parallel-size {group_size} must divide --data-parallel-size, which is {size or 1}")

    if address is None:
        if args.process_id is not None:
            raise ValueError("--process-id needs --coordinator-address")
        return size or 1

    _, _, port = address.rpartition(":")
    if address != "auto" and not port.isdigit():
        raise ValueError(f"--coordinator-address must be HOST:PORT or auto, not {address!r}")
    return 1


def launch(argv: Sequence[str], ranks: int, passed_on: Sequence[signal.Signals] = ()) -> None:
    """Run `jax-moe argv` as a job on this machine, and leave no process behind however it ends.

    The signals `passed_on` go to rank 0, which ends the job in its own time.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()

    processes: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        processes[0].send_signal(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A further Ctrl-C ends every rank at once.

    try:
        for rank in range(ranks):
            processes.append(_start_rank(argv, rank, ranks, port))
        for number in passed_on:
            signal.signal(number, pass_on)
        _supervise(processes)
    finally:
        for process in processes:  # All at once, or the others would report the first one's death.
            process.kill()
        for process in processes:
            process.wait()


def _start_rank(argv: Sequence[str], rank: int, ranks: int, port: int) -> subprocess.Popen[bytes]:
    # These go after the user's flags, which they override, and before any `--`.
    job_flags = [f"--coordinator-address=127.0.0.1:{port}", f"--data-parallel-size={ranks}", f"--process-id={rank}"]
    words, rest = split_at_end_of_flags(argv)

    threads = max(1, (os.cpu_count() or 1) // ranks)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "jax_moe", *words, *job_flags, *rest],
        env={"OMP_NUM_THREADS": str(threads), **os.environ},
        start_new_session=True,  # So that Ctrl-C reaches only this process, which then ends the ranks.
        preexec_fn=_die_with_parent,
        close_fds=False,  # The input may be a pipe that the shell has opened.
    )


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _supervise(processes: list[subprocess.Popen[bytes]]) -> None:
    """Return once every rank has succeeded. If one fails, so does this process."""
    rank = _wait_for_failure(processes)
    if rank is None:
        return

    deadline = time.monotonic() + _PARTING_SECONDS
    while time.monotonic() < deadline and any(process.poll() is None for process in processes):
        time.sleep(_POLL_SECONDS)

    # Rank 0 reports for the others. If it is killed, they go without a word, and may be gone before it is.
    if (processes[0].poll() or 0) < 0:
        rank = 0

    status = processes[rank].returncode
    if status < 0:
        raise RuntimeError(f"rank {rank} was killed by {signal.Signals(-status).name}")
    raise SystemExit(status)  # The rank has said why.


def _wait_for_failure(processes: list[subprocess.Popen[bytes]]) -> int | None:
    """Return the first rank that fails, or None once all have succeeded."""
    while True:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status not in (None, 0):
                return rank
        if None not in statuses:
            return None
        time.sleep(_POLL_SECONDS)


def leads(mesh: "Mesh | None") -> bool:
    """Return whether this process is rank 0, or alone."""
    return mesh is None or mesh.devices.flat[0] in mesh.local_devices


@contextmanager
def joined(args: argparse.Namespace) -> Iterator["Mesh | None"]:
    """Join the job, and yield its mesh, or None for a single process. An error inside the block ends every rank."""
    if (share := flags.engine_options(args).gpu_memory_utilization) is not None:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)

    if args.coordinator_address is None:
        yield None
        return

    reserve_stdout_for_results()

    import jax

    from jax_moe import distributed
    from jax_moe.distributed import groups
    from jax_moe.distributed.ranks import everyone

    jax.config.update("jax_cpu_collectives_implementation", None)  # Unused here, and it would listen on the network.
    address = None if args.coordinator_address == "auto" else args.coordinator_address
    mesh = distributed.initialize(
        address, args.data_parallel_size, args.process_id, expert_parallel_size=args.expert_parallel_size
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX has taken it, to note a preemption and carry on.

    try:
        yield mesh if args.expert_parallel_size else groups.single_group_unless(mesh, lambda ranks: _fits(args, ranks))
    except BaseException as error:
        if not args.traceback:
            everyone().abort(error)
        raise


def _fits(args: argparse.Namespace, ranks: int) -> bool:
    """Return whether a group of this many ranks can run the command's model, if it has one. No weight is read."""
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.distributed import memory

    if getattr(args, "model", None) is None:
        return True
    checkpoint = Checkpoint(args.model, getattr(args, "revision", None))
    size = loading.weight_bytes(checkpoint.config, loading.compute_dtype(args.dtype), checkpoint.claims_packed, ranks)
    return checkpoint.config.num_experts % ranks == 0 and memory.leaves_room_for_a_cache(size)


def reserve_stdout_for_results() -> None:
    """Send what Gloo, DeepEP and vLLM print to standard error. Only Python's `sys.stdout` stays on standard output."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(_STDOUT), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(_STDERR, _STDOUT)
