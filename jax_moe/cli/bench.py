"""Time the MoE layer and the engine beside the hardware's floor, load a server, or write a seeded checkpoint."""

import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax_moe.cli import flags, launcher, process
from jax_moe.textfile import parse_object, read_text
from jax_moe.tools.bench.shapes import CASES, DEFAULT_CASES, SHAPES, TOKEN_COUNTS, Case

_SUITES = ("layer", "engine", "exchange", "lora")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="?",
        choices=(*_SUITES, "load", "plot"),
        help="default: layer and engine; with ranks, engine and exchange",
    )
    parser.add_argument(
        "--shape", choices=SHAPES, help="of seeded weights; default: 20b, or tiny for one rank on a CPU"
    )
    parser.add_argument("--layers", type=int, metavar="N", help="fewer layers than the shape has")
    parser.add_argument("--write-checkpoint", type=Path, metavar="DIR", help="only write seeded weights to DIR")
    parser.add_argument("--model", help="default: seeded weights in a temporary folder; for load, the server's first")
    parser.add_argument("--tokens", type=int, nargs="+", metavar="N", help="default: 1 to 8192; for lora, 2048")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES, help="for the engine suite")
    parser.add_argument("--requests", type=int, metavar="N", help="for the full-load case, and for load (default: 64)")
    parser.add_argument("--http", action="store_true", help="run the single and full-load cases over HTTP too")
    parser.add_argument("--marlin", type=Path, metavar="_moe_C.abi3.so", help="default: that of an installed vLLM")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    parser.add_argument("--only", choices=_SUITES, help=argparse.SUPPRESS)  # For the jobs of a scaling run.
    group = parser.add_argument_group("load: any OpenAI-compatible server")
    group.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    group.add_argument("--api-key")
    group.add_argument("--concurrency", type=int, metavar="N", help="default: all requests at once")
    for name in ("input", "output"):
        group.add_argument(f"--{name}-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    group = parser.add_argument_group("plot")
    group.add_argument("--rows", type=Path, nargs="+", default=[], metavar="F.jsonl", help="what --json printed")
    group.add_argument("--output", type=Path, default=Path("performance.png"), help="default: %(default)s")
    flags.add_model_flags(parser)
    flags.add_engine_flags(parser)
    launcher.add_flags(parser)


def _print(rows: Iterator[dict[str, Any]], as_json: bool, silent: bool) -> None:
    if silent:
        list(rows)
        return
    heading = None
    for row in rows:
        if as_json:
            print(json.dumps(row), flush=True)
            continue
        cells = {name.replace("_", " "): "-" if value is None else str(value) for name, value in row.items()}
        widths = [max(len(name), 14) for name in cells]
        for line in [cells.keys()] * (list(cells) != heading) + [cells.values()]:
            print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)), flush=True)
        heading = list(cells)
    if not as_json:
        print()


@contextmanager
def _checkpoint(args: argparse.Namespace, shape: str) -> Iterator[str]:
    from jax_moe.tools.bench import seeded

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
                launcher.launch([*args.argv, f"--model={source}", "--only=engine"], count)
    if args.suite != "engine":
        launcher.launch([*args.argv, "--only=exchange"], most)


def _load(args: argparse.Namespace) -> None:
    from jax_moe.tools.bench import load

    process.allow_many_connections()
    case = Case(args.requests or 64, args.input_tokens, args.output_tokens)
    row = load.measure(args.url, args.model, args.api_key, case, args.concurrency or case.requests)
    _print(iter([row]), args.json, silent=False)


def _plot(args: argparse.Namespace) -> None:
    from jax_moe.tools.bench import plot

    lines = [(path, line) for path in args.rows for line in read_text(path, 1 << 20).splitlines() if line.strip()]
    plot.draw([parse_object(line, path) for path, line in lines], args.output)


def run(args: argparse.Namespace) -> None:
    sizes = *(args.tokens or ()), args.requests, args.concurrency, args.input_tokens, args.output_tokens
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError("counts of tokens and of requests must be at least 1")
    count = launcher.local_ranks(args)
    alone = args.suite not in (None, "engine", "exchange") or args.http or "own-loop" in args.cases
    if alone and (count > 1 or args.coordinator_address):
        raise ValueError("that benchmark runs on one rank")
    if args.suite == "load":
        _load(args)
    elif args.suite == "plot":
        _plot(args)
    elif args.write_checkpoint:
        from jax_moe.tools.bench import seeded

        seeded.write(args.write_checkpoint, args.shape or "20b", args.layers)
    elif count > 1:
        _scale(args, count)
    else:
        with launcher.joined(args) as mesh:
            _measure(args, mesh)


def _measure(args: argparse.Namespace, mesh: Any) -> None:
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.distributed import memory
    from jax_moe.distributed.ranks import ranks_of
    from jax_moe.tools.bench import engine, exchange, hardware, layer, seeded, training

    memory.share_device()
    chosen = args.only or args.suite
    suites = [chosen] if chosen else ["engine", "exchange"] if mesh else ["layer", "engine"]
    if "exchange" in suites and ranks_of(mesh).size == 1:
        raise ValueError("the exchange suite needs --data-parallel-size 2 or more")
    show = functools.partial(_print, as_json=args.json, silent=ranks_of(mesh).rank > 0)
    ceilings = hardware.measure()
    shape, tokens = args.shape or ("20b" if ceilings.is_gpu else "tiny"), args.tokens or TOKEN_COUNTS

    def model() -> tuple[Any, bool]:
        with _checkpoint(args, shape) as source:
            checkpoint = Checkpoint(source)
            return loading.build(checkpoint, args.dtype, args.backend, mesh, args.exchange), checkpoint.seeded

    show(iter([ceilings.row()]))
    if "layer" in suites:
        show(layer.rows(seeded.config(shape), tokens, ceilings, args.backend, args.marlin))
    if "engine" in suites:
        cases = {name: CASES[name] for name in args.cases}
        if args.requests and "full-load" in cases:
            cases["full-load"] = cases["full-load"]._replace(requests=args.requests)
        process.allow_many_connections()
        show(engine.rows(*model(), cases, flags.engine_options(args), ceilings, args.http))
    if "exchange" in suites:
        show(exchange.rows(seeded.config(shape), tokens, mesh))
    if "lora" in suites:
        show(training.rows(*model(), args.tokens[0] if args.tokens else 2048))
