"""`bench tinker`."""

import argparse
from collections.abc import Iterator
from typing import cast

from jax_moe.cli import flags, tinker
from jax_moe.cli.bench import shared, table
from jax_moe.tools.bench.rows import Row
from jax_moe.tools.bench.training.cases import TRAINING_CASES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, default in (("--rollouts", 256), ("--prompt-tokens", 170), ("--new-tokens", 230)):
        parser.add_argument(flag, type=shared.at_least(1), default=default, metavar="N", help="default: %(default)s")
    parser.add_argument("--train-mlp", action=argparse.BooleanOptionalAction, default=True, help="adapt the experts")
    shared.add_json_flag(parser)
    shared.add_weights_flags(parser)
    flags.add_model_flags(parser, invariant_by_default=True)


def run(args: argparse.Namespace) -> None:
    """Time a training step through Tinker's SDK beside a direct one, and a loop of rollouts and updates."""
    tinker.check_installed()
    with shared.weights(args) as source:
        table.show(_rows(args, source), args.json)


def _rows(args: argparse.Namespace, source: str) -> Iterator[Row]:
    from jax_moe.tools.bench.training import suite
    from jax_moe.tools.bench.training import tinker as through_sdk

    ceilings = shared.start_device()
    yield ceilings.row()

    case = TRAINING_CASES["lora-packed"]
    if not args.train_mlp:
        case = case._replace(targets=("attention",))
    model, seeded = shared.load_model(args, source)
    alone = suite.Settings(cases=[case], times_pure_jax=False, profiles=False, lists_all_kernels=False, peer_rows=())
    (direct,) = suite.rows(model, seeded, ceilings, alone)
    yield direct

    direct_ms = cast(float | None, direct.get("jax_moe_ms"))
    settings = through_sdk.Settings(case, direct_ms, args.rollouts, args.prompt_tokens, args.new_tokens, args.train_mlp)
    yield from through_sdk.rows(model, settings)
