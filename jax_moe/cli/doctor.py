"""Check this machine's set-up, and say how to mend it."""

import argparse

from jax_moe.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also check that this folder or hub id fits; its weights are not downloaded")
    parser.add_argument("--data-parallel-size", type=int, default=1, metavar="R", help="ranks that share the model")
    flags.add_dtype_flag(parser)


def run(args: argparse.Namespace) -> None:
    from jax_moe.tools import doctor

    if args.data_parallel_size < 1:
        raise ValueError("--data-parallel-size must be at least 1")
    failed = []
    for name, verdict, text in doctor.examine(args.model, args.dtype, args.data_parallel_size):
        print(f"{verdict:<8}{name:<16}{text}", flush=True)
        failed += [name] * (verdict == "FAILED")
    if failed:
        raise ValueError(f"these checks failed: {', '.join(failed)}")
