"""`bench checkpoint` and `bench plot`, which write files and time nothing."""

import argparse
from pathlib import Path

from jax_moe.cli import flags
from jax_moe.textfile import parse_object, read_text
from jax_moe.tools.weights.shapes import SHAPES

_MAX_ROWS_BYTES = 16 << 20


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="new or empty")
    parser.add_argument("--shape", choices=[*SHAPES, "trained"], default="20b", help="default: %(default)s")
    parser.add_argument("--layers", type=int, metavar="N", help="fewer layers than a seeded shape has")
    flags.add_backend_flag(parser)


def run_checkpoint(args: argparse.Namespace) -> None:
    """Write seeded weights of a published shape, or train a small GPT-OSS on Python's library, on a GPU."""
    from jax_moe.tools.weights import seeded, trained

    if args.shape != "trained":
        seeded.write(args.folder, args.shape, args.layers)
    elif args.layers is None:
        trained.write(args.folder, trained.SCHEDULE, args.backend)
    else:
        raise ValueError("--layers is for seeded weights, so it cannot go with --shape trained")


def add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=Path, nargs="+", required=True, metavar="F.jsonl", help="what --json printed")
    parser.add_argument("--output", type=Path, default=Path("performance.png"), help="default: %(default)s")


def run_plot(args: argparse.Namespace) -> None:
    """Draw the rows of the layer and engine suites."""
    from jax_moe.tools.bench import plot

    rows = []
    for path in args.rows:
        lines = read_text(path, _MAX_ROWS_BYTES).splitlines()
        rows += [parse_object(line, path) for line in lines if line.strip()]
    plot.draw(rows, args.output)
