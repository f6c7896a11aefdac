"""`bench ready`, `bench load` and `bench ranks`: a server's start, and what it can stream."""

import argparse
import os
import tempfile
from pathlib import Path

from jax_moe.cli import launcher, process
from jax_moe.cli.bench import shared, table
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.serving import startup


def add_ready_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server_flags", nargs="*", metavar="-- FLAG", help="for jax-moe serve")
    shared.add_weights_flags(parser)
    shared.add_json_flag(parser)


def run_ready(args: argparse.Namespace) -> None:
    """Start a server twice, and time each start."""
    with shared.weights(args) as source:
        table.show(startup.rows(source, args.server_flags), args.json)


def _add_stream_arguments(parser: argparse.ArgumentParser, requests: int, fewest_tokens: int) -> None:
    sizes = {"--requests": (1, requests), "--input-tokens": (1, 1024), "--output-tokens": (fewest_tokens, 1024)}
    for flag, (least, default) in sizes.items():
        parser.add_argument(
            flag, type=shared.at_least(least), default=default, metavar="N", help="default: %(default)s"
        )
    shared.add_json_flag(parser)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--model", help="default: the server's first")
    parser.add_argument("--api-key")
    parser.add_argument("--concurrency", type=shared.at_least(1), metavar="N", help="default: all requests at once")
    _add_stream_arguments(parser, requests=64, fewest_tokens=1)


def run_load(args: argparse.Namespace) -> None:
    """Stream completions from any OpenAI-compatible server, and time them."""
    from jax_moe.tools.bench.serving import load

    process.allow_many_connections()
    case = Case(args.requests, args.input_tokens, args.output_tokens)
    table.show([load.measure(args.url, args.model, args.api_key, case, args.concurrency or case.requests)], args.json)


def add_ranks_arguments(parser: argparse.ArgumentParser) -> None:
    _add_stream_arguments(parser, requests=256, fewest_tokens=2)
    launcher.add_flags(parser, chooses_exchange=False)


def run_ranks(args: argparse.Namespace) -> None:
    """Time the hosts' side of a job, with that many requests on each rank, and stand-ins for the GPUs."""
    count = launcher.local_ranks(args)
    if count == 1 and args.coordinator_address is None:
        raise ValueError("the ranks suite needs --data-parallel-size 2 or more")
    os.environ["JAX_PLATFORMS"] = "cpu"
    if count > 1:
        launcher.launch(args.argv, count)
        return

    with launcher.joined(args) as mesh, tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        from jax_moe.checkpoint.loading import load
        from jax_moe.tools.bench.serving import ranks
        from jax_moe.tools.weights import seeded

        assert mesh is not None
        process.allow_many_connections()
        seeded.write(Path(folder), "tiny")
        each_rank = Case(args.requests, args.input_tokens, args.output_tokens)
        table.show(ranks.rows(load(folder, mesh=mesh), mesh, each_rank), args.json)
