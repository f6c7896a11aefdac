"""Check this machine's set-up, and say how to mend it."""

import argparse

from jax_moe.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also check that this folder or hub id fits; its weights are not downloaded")
    parser.add_argument("--data-parallel-size", type=int, default=1, metavar="R", help="ranks that share the model")
    flags.add_dtype_flag(parser)
    parser.add_argument(
        "--compile",
        nargs="*",
        metavar="CAPABILITY",
        help="instead, compile the GPU kernels for these cards, with no GPU; default: 8.0 8.9 9.0 10.0 12.0",
    )


def run(args: argparse.Namespace) -> None:
    if args.data_parallel_size < 1:
        raise ValueError("--data-parallel-size must be at least 1")

    if args.compile is None:
        from jax_moe.tools import doctor

        findings = doctor.examine(args.model, args.dtype, args.data_parallel_size)
    else:
        from jax_moe.tools import compile_check

        findings = compile_check.examine(args.compile, args.model, args.dtype, args.data_parallel_size)

    failed = []
    for name, verdict, text in findings:
        print(f"{verdict:<8}{name:<16}{text}", flush=True)
        if verdict == "FAILED":
            failed.append(name)
    if failed:
        raise ValueError(f"these checks failed: {', '.join(failed)}")
