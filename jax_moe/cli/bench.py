"""Time the MoE layer and the engine beside the hardware's floor, or write a seeded checkpoint."""

import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax_moe.bench.shapes import CASES, DEFAULT_CASES, SHAPES, TOKEN_COUNTS
from jax_moe.cli import flags, ranks

_SUITES = ("layer", "engine", "exchange", "lora")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=_SUITES, help="default: layer and engine; with ranks, engine and exchange"
    )
    parser.add_argument(
        "--shape", choices=SHAPES, help="of seeded weights; default: 20b, or tiny for one rank on a CPU"
    )
    parser.add_argument("--layers", type=int, metavar="N", help="fewer layers than the shape has")
    parser.add_argument("--write-checkpoint", type=Path, metavar="DIR", help="only write seeded weights to DIR")
    parser.add_argument("--model", help="for engine and lora; default: seeded weights in a temporary folder")
    parser.add_argument("--tokens", type=int, nargs="+", metavar="N", help="default: 1 to 8192; for lora, 2048")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES, help="for the engine suite")
    parser.add_argument("--marlin", type=Path, metavar="_moe_C.abi3.so", help="default: that of an installed vLLM")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    parser.add_argument("--only", choices=_SUITES, help=argparse.SUPPRESS)  # For the jobs of a scaling run.
    flags.add_model_flags(parser)
    ranks.add_flags(parser)


def _print(rows: Iterator[dict[str, Any]], as_json: bool, silent: bool) -> None:
    if silent:
        list(rows)
        return
    for number, row in enumerate(rows):
        if as_json:
            print(json.dumps(row), flush=True)
            continue
        cells = {name.replace("_", " "): "-" if value is None else str(value) for name, value in row.items()}
        widths = [max(len(name), 14) for name in cells]
        for line in [cells.keys()] * (number == 0) + [cells.values()]:
            print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)), flush=True)
    if not as_json:
        print()


@contextmanager
def _checkpoint(args: argparse.Namespace, shape: str) -> Iterator[str]:
    from jax_moe.bench import seeded

    if args.model:
        yield args.model
        return
    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        seeded.write(Path(folder), shape, args.layers)
        yield folder


def _scale(args: argparse.Namespace, most: int) -> None:
    """The engine on 1, 2, 4, ... ranks of this machine, and the exchanges on all of them."""
    if args.suite in (None, "engine"):
        with _checkpoint(args, args.shape or "20b") as source:
            for count in sorted({most} | {2**power for power in range(most.bit_length())}):
                ranks.launch([*args.argv, f"--model={source}", "--only=engine"], count)
    if args.suite != "engine":
        ranks.launch([*args.argv, "--only=exchange"], most)


def run(args: argparse.Namespace) -> None:
    if min(args.tokens or [1]) < 1:
        raise ValueError("--tokens must be at least 1")
    count = ranks.local_ranks(args)
    if args.suite in ("layer", "lora") and (count > 1 or args.coordinator_address):
        raise ValueError(f"the {args.suite} suite runs on one rank")
    if args.write_checkpoint:
        from jax_moe.bench import seeded

        seeded.write(args.write_checkpoint, args.shape or "20b", args.layers)
    elif count > 1:
        _scale(args, count)
    else:
        with ranks.joined(args) as mesh:
            _measure(args, mesh)


def _measure(args: argparse.Namespace, mesh: Any) -> None:
    from jax_moe import memory
    from jax_moe.bench import engine, exchange, hardware, layer, seeded, training
    from jax_moe.distributed.team import team_of

    memory.share_device()
    chosen = args.only or args.suite
    suites = [chosen] if chosen else ["engine", "exchange"] if mesh else ["layer", "engine"]
    if "exchange" in suites and team_of(mesh).size == 1:
        raise ValueError("the exchange suite needs --data-parallel-size 2 or more")
    show = functools.partial(_print, as_json=args.json, silent=team_of(mesh).rank > 0)
    ceilings = hardware.measure()
    shape, tokens = args.shape or ("20b" if ceilings.is_gpu else "tiny"), args.tokens or TOKEN_COUNTS
    show(iter([ceilings.row()]))
    if "layer" in suites:
        show(layer.rows(seeded.config(shape), tokens, ceilings, args.backend, args.marlin))
    if "engine" in suites:
        with _checkpoint(args, shape) as source:
            show(engine.rows(source, args.cases, ceilings, args.dtype, args.backend, mesh, args.exchange))
    if "exchange" in suites:
        show(exchange.rows(seeded.config(shape), tokens, mesh))
    if "lora" in suites:
        with _checkpoint(args, shape) as source:
            show(training.rows(source, args.tokens[0] if args.tokens else 2048, args.dtype, args.backend))
