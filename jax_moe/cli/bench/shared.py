"""What several suites share: their flags, their weights, and the process of their peer."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from jax_moe.cli import process
from jax_moe.textfile import JsonObject, parse_object
from jax_moe.tools.bench.rows import Row, or_failure
from jax_moe.tools.weights.shapes import SHAPES

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jax_moe.model import Model
    from jax_moe.tools.bench.hardware import Ceilings


def at_least(least: int) -> Callable[[str], int]:
    """Return the type of a flag that takes a count."""

    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return count


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")


def add_shape_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=SHAPES, help="of seeded weights; default: 20b, or tiny on a CPU")


def add_weights_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: seeded weights in a temporary folder")
    add_shape_flag(parser)
    parser.add_argument("--layers", type=int, metavar="N", help="fewer layers than the shape has")
    parser.add_argument("--weights-of-parent", help=argparse.SUPPRESS)  # For the processes that a suite starts.


def add_peer_flags(parser: argparse.ArgumentParser, peer: str, arguments_of: str) -> None:
    parser.add_argument("--peer", choices=[peer], help="first run the cases there, in a process of its own")
    parser.add_argument("--peer-arguments", metavar="JSON", help=f"for {arguments_of}")
    parser.add_argument("--only-peer", action="store_true", help="do not run the cases through jax-moe")


def peer_arguments(args: argparse.Namespace) -> JsonObject:
    if not args.peer and (args.peer_arguments or args.only_peer):
        raise ValueError("--peer-arguments and --only-peer need --peer")
    return parse_object(args.peer_arguments or "{}", "--peer-arguments")


def shape_of(args: argparse.Namespace) -> str:
    return args.shape or ("20b" if process.expects_gpu() else "tiny")


@contextmanager
def weights(args: argparse.Namespace) -> Iterator[str]:
    """Yield the user's checkpoint, or seeded weights in a temporary folder."""
    if args.model and (args.shape or args.layers is not None):
        raise ValueError("--shape and --layers are for seeded weights, so they cannot go with --model")
    if source := args.model or args.weights_of_parent:
        yield source
        return

    from jax_moe.tools.weights import seeded

    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        seeded.write(Path(folder), shape_of(args), args.layers)
        yield folder


def start_device(profiles: bool = False) -> "Ceilings":
    """Start JAX, with room left for torch, and measure the device."""
    from bridge.tools import kernel_trace
    from jax_moe.distributed import memory
    from jax_moe.tools.bench import hardware

    process.keep_compiled_code()
    memory.share_device()
    if profiles:
        kernel_trace.check_available()
    return hardware.measure()


def load_model(args: argparse.Namespace, source: str, mesh: "Mesh | None" = None) -> tuple["Model", bool]:
    """Return the model, and whether its weights are seeded."""
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint(source)
    exchange = args.exchange if mesh else "auto"
    model = loading.build(checkpoint, args.dtype, args.backend, mesh, exchange, batch_invariant=args.batch_invariant)
    return model, checkpoint.seeded


def after_peer(args: argparse.Namespace, source: str, ours: Callable[[Sequence[Row]], Iterator[Row]]) -> Iterator[Row]:
    """Yield the peer's rows, and then ours. The peer goes first, since JAX never gives the GPU's memory back."""
    peer_rows = []
    if args.peer:
        argv = [*args.argv, "--only-peer", f"--weights-of-parent={source}"]
        for row in or_failure(args.peer, _rows_of_process(argv)):
            peer_rows.append(row)
            yield row
    yield from ours(peer_rows)


def _rows_of_process(argv: Sequence[str]) -> Iterator[Row]:
    command = [sys.executable, "-m", "jax_moe", *argv, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        yield from map(json.loads, child.stdout or ())
    if child.returncode:
        raise ValueError(f"its process ended with status {child.returncode}, and its log says why")
