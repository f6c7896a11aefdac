"""`bench layer` and `bench exchange`: the parts of one MoE layer."""

import argparse
import itertools

from jax_moe.cli import flags, launcher, process
from jax_moe.cli.bench import shared, table

_TOKEN_COUNTS = (1, 8, 32, 128, 512, 2048, 8192)


def _add_size_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=shared.at_least(1), nargs="+", default=_TOKEN_COUNTS, metavar="N", help="default: 1 to 8192"
    )
    shared.add_shape_flag(parser)
    shared.add_json_flag(parser)


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    _add_size_arguments(parser)
    flags.add_backend_flag(parser)


def run_layer(args: argparse.Namespace) -> None:
    """Time one MoE layer, beside its floor and pure JAX."""
    from jax_moe.tools.bench import layer
    from jax_moe.tools.weights import seeded

    ceilings = shared.start_device()
    rows = layer.rows(seeded.config(shared.shape_of(args)), args.tokens, ceilings, args.backend)
    table.show(itertools.chain([ceilings.row()], rows), args.json)


def add_exchange_arguments(parser: argparse.ArgumentParser) -> None:
    _add_size_arguments(parser)
    launcher.add_flags(parser, chooses_exchange=False)


def run_exchange(args: argparse.Namespace) -> None:
    """Time each exchange's dispatch and combine, between the ranks of a job."""
    if (count := launcher.local_ranks(args)) > 1:
        launcher.launch(args.argv, count)
        return

    with launcher.joined(args) as mesh:
        from jax_moe.tools.bench import exchange
        from jax_moe.tools.weights import seeded

        if mesh is None or mesh.size == 1:
            raise ValueError("the exchange suite needs --data-parallel-size 2 or more")
        process.keep_compiled_code()
        rows = exchange.rows(seeded.config(shared.shape_of(args)), args.tokens, mesh)
        table.show(rows, args.json, prints=launcher.leads(mesh))
