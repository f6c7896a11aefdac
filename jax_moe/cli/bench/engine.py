"""`bench engine` and `bench profile`."""

import argparse
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from jax_moe.cli import flags, launcher
from jax_moe.cli.bench import shared, table
from jax_moe.textfile import JsonObject
from jax_moe.tools.bench.engine import cases, peer
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.rows import Row

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jax_moe.config import ModelConfig


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*cases.CASES, *cases.GROUPS]
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=cases.DEFAULT_CASES, metavar="CASE", help="%(choices)s"
    )
    parser.add_argument(
        "--requests", type=shared.at_least(1), nargs="+", default=(), metavar="N", help="for sweep and full-load"
    )
    shared.add_json_flag(parser)
    shared.add_weights_flags(parser)
    flags.add_model_flags(parser)
    flags.add_engine_flags(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument("--profile", action="store_true", help="after timing the cases, profile them too")
    shared.add_peer_flags(parser, "vllm", arguments_of="vLLM's LLM")
    launcher.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    """Time cases through LLM.generate, beside their floors and vLLM."""
    ranks = launcher.local_ranks(args)
    chosen = _chosen_cases(args)
    overrides = shared.peer_arguments(args)
    if (ranks > 1 or args.coordinator_address) and (args.peer or args.profile):
        raise ValueError("--peer and --profile run on one rank")
    if args.peer:
        peer.check(chosen, flags.engine_options(args), args.dtype)

    if args.only_peer:
        _run_peer(args, chosen, overrides)
    elif ranks > 1:
        _scale(args, ranks)
    else:
        with launcher.joined(args) as mesh, shared.weights(args) as source:
            ours = functools.partial(_rows, args, chosen, source, mesh=mesh, times=True, profiles=args.profile)
            table.show(shared.after_peer(args, source, ours), args.json, prints=launcher.leads(mesh))


def run_profile(args: argparse.Namespace) -> None:
    """Show where the GPU's time goes in the steps of the engine's cases."""
    chosen = _chosen_cases(args)
    with shared.weights(args) as source:
        table.show(_rows(args, chosen, source, peer_rows=[], mesh=None, times=False, profiles=True), args.json)


def _chosen_cases(args: argparse.Namespace) -> dict[str, Case]:
    chosen = cases.chosen(args.cases, args.requests, args.max_num_seqs)
    if "conversations" in chosen and not args.kv_cache_bytes:
        raise ValueError("the conversations case fills 80% of the cache, so it needs --kv-cache-bytes")
    if args.speculative_config and (own := [name for name, case in chosen.items() if case.setup.speculation]):
        raise ValueError(f"the {own[0]} case has its own speculation, so it takes no --speculative-config")
    return chosen


def _sized(
    args: argparse.Namespace, chosen: Mapping[str, Case], config: "ModelConfig", itemsize: int
) -> dict[str, Case]:
    sized = dict(chosen)
    if "conversations" in sized:
        itemsize = 1 if flags.engine_options(args).has_fp8_cache else itemsize
        sized["conversations"] = cases.filling_cache(sized["conversations"], config, itemsize, args.kv_cache_bytes)
    return sized


def _scale(args: argparse.Namespace, most: int) -> None:
    """Run the cases on 1, 2, 4, ... ranks of this machine, or on that many groups of a given size."""
    group_size = args.expert_parallel_size or 1
    doublings = {group_size * 2**power for power in range((most // group_size).bit_length())}
    with shared.weights(args) as source:
        for ranks in sorted(doublings | {most}):
            launcher.launch([*args.argv, f"--weights-of-parent={source}"], ranks)


def _run_peer(args: argparse.Namespace, chosen: Mapping[str, Case], overrides: JsonObject) -> None:
    launcher.reserve_stdout_for_results()
    peer.import_vllm()

    from jax_moe.checkpoint.reader import Checkpoint

    with shared.weights(args) as source:
        checkpoint = Checkpoint(source)
        sized = _sized(args, chosen, checkpoint.config, itemsize=2)
        table.show(peer.rows(checkpoint, sized, flags.engine_options(args), overrides), args.json)


def _rows(
    args: argparse.Namespace,
    chosen: Mapping[str, Case],
    source: str,
    peer_rows: Sequence[Row],
    *,
    mesh: "Mesh | None",
    times: bool,
    profiles: bool,
) -> Iterator[Row]:
    from jax_moe.distributed import memory
    from jax_moe.tools.bench.engine import suite

    options = flags.engine_options(args)
    memory.share_device_with_engine(options.gpu_memory_utilization)  # As `LLM` does, so that the cache is as large.
    ceilings = shared.start_device(profiles)
    yield ceilings.row()

    model, is_seeded = shared.load_model(args, source, mesh)
    settings = suite.Settings(
        cases=_sized(args, chosen, model.config, model.dtype.itemsize),
        options=options,
        times=times,
        profiles=profiles,
        lists_all_kernels=args.json,
        peer_speeds=peer.speeds(peer_rows),
    )
    yield from suite.rows(model, is_seeded, ceilings, settings)
