"""Check this machine's set-up, or that of a job's ranks, and say how to mend it."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jax_moe.cli import flags, launcher

if TYPE_CHECKING:
    from jax_moe.tools.doctor.findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also check that this folder or hub id fits; its weights are not downloaded")
    flags.add_dtype_flag(parser)
    parser.add_argument(
        "--compile",
        nargs="*",
        metavar="CAPABILITY",
        help="instead, compile the GPU kernels for these cards, with no GPU; default: 8.0 8.9 9.0 10.0 12.0",
    )
    launcher.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    local_ranks = launcher.local_ranks(args)
    if args.compile is not None:
        failed = _show(_compile(args))
    elif local_ranks > 1:
        launcher.launch(args.argv, local_ranks)
        return
    elif args.coordinator_address is None:
        from jax_moe.tools.doctor import machine

        failed = _show(machine.examine(args.model, args.dtype, ranks=1))
    else:
        failed = _examine_job(args)

    if failed:
        raise ValueError(f"these checks failed: {', '.join(failed)}")


def _compile(args: argparse.Namespace) -> Iterable["Finding"]:
    if args.coordinator_address is not None:
        raise ValueError("--compile starts no ranks, so it takes no --coordinator-address")

    from jax_moe.tools.doctor import compilation

    group_size = args.expert_parallel_size or args.data_parallel_size or 1
    return compilation.examine(args.compile, args.model, args.dtype, group_size)


def _examine_job(args: argparse.Namespace) -> list[str]:
    """Check the job, and return the names of the failed checks on rank 0, which alone prints."""
    with launcher.joined(args) as mesh:
        from jax_moe.tools.doctor import cluster

        assert mesh is not None
        findings = cluster.examine(mesh, args.model, args.dtype, args.exchange)
        if launcher.leads(mesh):
            return _show(findings)
        list(findings)
        return []


def _show(findings: Iterable["Finding"]) -> list[str]:
    """Print the findings, and return the names of those that failed."""
    failed = []
    for name, verdict, text in findings:
        print(f"{verdict:<8}{name:<16}{text}", flush=True)
        if verdict == "FAILED":
            failed.append(name)
    return failed
