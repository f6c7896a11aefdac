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
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax.sharding import Mesh

_MAX_RANKS = 1024
_PARTING_SECONDS = 5  # After one rank has failed, for the others to say why and go.
_SET_PARENT_DEATH_SIGNAL = 1


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several ranks")
    group.add_argument(
        "--data-parallel-size", "--num-processes", "-dp", type=int, metavar="R", help="ranks in the job; default: 1"
    )
    group.add_argument("--exchange", choices=("auto", "deepep", "all_to_all"), default="auto", help="moves the tokens")
    group.add_argument(
        "--coordinator-address",
        metavar="HOST:PORT",
        help='be one rank of a job, instead of starting R here; "auto" asks SLURM or Open MPI',
    )
    group.add_argument("--process-id", type=int, metavar="I", help="this rank, from 0; rank 0 runs on HOST")


def local_ranks(args: argparse.Namespace) -> int:
    """How many ranks this command should start; 1 if it is the one to do the work."""
    size = args.data_parallel_size
    if size is not None and not 1 <= size <= _MAX_RANKS:
        raise ValueError(f"--data-parallel-size must be from 1 to {_MAX_RANKS}, not {size}")
    if args.coordinator_address is None:
        if args.process_id is not None:
            raise ValueError("--process-id needs --coordinator-address")
        return size or 1
    if args.coordinator_address != "auto" and not args.coordinator_address.rpartition(":")[2].isdigit():
        raise ValueError(f"--coordinator-address must be HOST:PORT or auto, not {args.coordinator_address!r}")
    return 1


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def launch(argv: Sequence[str], ranks: int, passed_on: Sequence[signal.Signals] = ()) -> None:
    """Run `jax-moe argv` as a job on this machine, and leave no process behind however it ends.

    The signals `passed_on` go to rank 0, which ends the job in its own time.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = [f"--coordinator-address=127.0.0.1:{probe.getsockname()[1]}", f"--data-parallel-size={ranks}"]
    # After the user's flags, which they override, and before any `--`.
    cut = argv.index("--") if "--" in argv else len(argv)
    threads = str(max(1, (os.cpu_count() or 1) // ranks))
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(ranks):
            command = [sys.executable, "-P", "-m", "jax_moe", *argv[:cut], *job, f"--process-id={rank}", *argv[cut:]]
            # In a session of their own, so that Ctrl-C reaches only this process, which then ends them.
            options = {"start_new_session": True, "preexec_fn": _die_with_parent, "close_fds": False}
            processes.append(subprocess.Popen(command, env={"OMP_NUM_THREADS": threads, **os.environ}, **options))  # type: ignore[call-overload]
        for number in passed_on:
            signal.signal(number, lambda number, _: processes[0].send_signal(number))
        _supervise(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _supervise(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline, first = None, (0, 0)
    while None in (codes := [process.poll() for process in processes]) or deadline is None:
        if deadline is None and any(codes):
            deadline, first = time.monotonic() + _PARTING_SECONDS, next((r, c) for r, c in enumerate(codes) if c)
        elif codes == [0] * len(codes):
            return
        if deadline is not None and time.monotonic() > deadline:
            break
        time.sleep(0.05)
    rank, code = first
    if code < 0:
        raise RuntimeError(f"rank {rank} was killed by {signal.Signals(-code).name}")
    raise SystemExit(code)  # The rank has said why.


def leads(mesh: "Mesh | None") -> bool:
    return mesh is None or mesh.devices.flat[0] in mesh.local_devices


@contextmanager
def joined(args: argparse.Namespace) -> Iterator["Mesh | None"]:
    """The job's mesh, or None for a single process. An error inside the block ends every rank."""
    if args.coordinator_address is None:
        yield None
        return
    # Gloo and DeepEP print to standard output, which is for results.
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)

    import jax

    from jax_moe import distributed

    jax.config.update("jax_cpu_collectives_implementation", None)  # Unused here, and it would listen on the network.
    address = None if args.coordinator_address == "auto" else args.coordinator_address
    mesh = distributed.initialize(address, args.data_parallel_size, args.process_id)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX has taken it, to note a preemption and carry on.
    try:
        yield mesh
    except BaseException as error:
        if not args.traceback:
            distributed.everyone().abort(error)
        raise
