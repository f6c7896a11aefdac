"""`bench lora`."""

import argparse
import functools
from collections.abc import Iterator, Sequence

from jax_moe.cli import flags, launcher
from jax_moe.cli.bench import shared, table
from jax_moe.tools.bench.rows import Row
from jax_moe.tools.bench.training import peer
from jax_moe.tools.bench.training.cases import DEFAULT_TRAINING_CASE, TRAINING_CASES, TrainingCase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=TRAINING_CASES, default=[DEFAULT_TRAINING_CASE])
    parser.add_argument("--tokens", type=shared.at_least(2), nargs="+", metavar="N", help="of lora-step; default: 2048")
    parser.add_argument(
        "--pure-jax",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time the lora-step case with pure JAX's experts too, which is slow",
    )
    parser.add_argument("--profile", action="store_true", help="after timing the cases, profile them too")
    shared.add_peer_flags(parser, "transformers", arguments_of="from_pretrained")
    shared.add_json_flag(parser)
    shared.add_weights_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    """Time LoRA steps, beside their floors and transformers with peft."""
    cases = _cases(args)
    overrides = shared.peer_arguments(args)
    if args.peer:
        peer.check_installed()

    with shared.weights(args) as source:
        if args.only_peer:
            launcher.reserve_stdout_for_results()
            rows = peer.rows(source, cases, None if args.dtype == "auto" else args.dtype, overrides)
        else:
            rows = shared.after_peer(args, source, functools.partial(_rows, args, cases, source))
        table.show(rows, args.json)


def _cases(args: argparse.Namespace) -> list[TrainingCase]:
    if args.tokens and DEFAULT_TRAINING_CASE not in args.cases:
        raise ValueError(f"--tokens sets the length only of the {DEFAULT_TRAINING_CASE} case")

    cases = []
    for name in dict.fromkeys(args.cases):
        if name == DEFAULT_TRAINING_CASE and args.tokens:
            cases += [TRAINING_CASES[name]._replace(lengths=(tokens,)) for tokens in args.tokens]
        else:
            cases.append(TRAINING_CASES[name])
    return cases


def _rows(args: argparse.Namespace, cases: list[TrainingCase], source: str, peer_rows: Sequence[Row]) -> Iterator[Row]:
    from jax_moe.tools.bench.training import suite

    ceilings = shared.start_device(args.profile)
    yield ceilings.row()

    settings = suite.Settings(
        cases=cases,
        times_pure_jax=args.pure_jax,
        profiles=args.profile,
        lists_all_kernels=args.json,
        peer_rows=peer_rows,
    )
    yield from suite.rows(*shared.load_model(args, source), ceilings, settings)
