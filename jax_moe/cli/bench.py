"""Time the MoE layer and the engine beside the hardware's floor, or write a seeded checkpoint."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax_moe.bench.shapes import CASES, DEFAULT_CASES, SHAPES, TOKEN_COUNTS
from jax_moe.cli import flags

_SUITES = ("layer", "engine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=_SUITES, help="default: both")
    parser.add_argument("--shape", choices=SHAPES, help="of seeded weights; default: 20b on a GPU, tiny on a CPU")
    parser.add_argument("--layers", type=int, metavar="N", help="fewer layers than the shape has")
    parser.add_argument("--write-checkpoint", type=Path, metavar="DIR", help="only write seeded weights to DIR")
    parser.add_argument("--model", help="the engine suite's checkpoint; default: seeded weights in a temporary folder")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKEN_COUNTS, metavar="N", help="for the layer suite")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES, help="for the engine suite")
    parser.add_argument("--marlin", type=Path, metavar="_moe_C.abi3.so", help="default: that of an installed vLLM")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    flags.add_model_flags(parser)


def _print(rows: Iterator[dict[str, Any]], as_json: bool) -> None:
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


def run(args: argparse.Namespace) -> None:
    if min(args.tokens) < 1:
        raise ValueError("--tokens must be at least 1")
    from jax_moe.bench import seeded

    if args.write_checkpoint:
        seeded.write(args.write_checkpoint, args.shape or "20b", args.layers)
        return

    from jax_moe import memory
    from jax_moe.bench import engine, hardware, layer

    memory.share_device()
    ceilings = hardware.measure()
    shape = args.shape or ("20b" if ceilings.is_gpu else "tiny")
    _print(iter([ceilings.row()]), args.json)
    if args.suite != "engine":
        _print(layer.rows(seeded.config(shape), args.tokens, ceilings, args.backend, args.marlin), args.json)
    if args.suite != "layer":
        with _checkpoint(args, shape) as source:
            _print(engine.rows(source, args.cases, ceilings, args.dtype, args.backend), args.json)
