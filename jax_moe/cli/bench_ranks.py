"""The suites of `jax-moe bench` that measure a job of several ranks without needing several GPUs."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from jax_moe.cli import bench_table, flags, launcher, process
from jax_moe.tools.bench.cases import Case

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jax_moe.model import Model

SUITES = ("scheduling", "ranks", "one-rank")
_STREAMS = 256  # Of each rank, in the ranks suite.
_REQUESTS = 32  # In the one-rank suite.
_LAYER_KINDS = 2  # With a window and without.


def run(args: argparse.Namespace, local_ranks: int) -> None:
    is_job = local_ranks > 1 or args.coordinator_address is not None
    if is_job != (args.suite == "ranks"):
        needs = "runs on one rank" if is_job else "needs --data-parallel-size 2 or more"
        raise ValueError(f"the {args.suite} suite {needs}")
    for name in ("model", "cases", "tokens", "http", "peer", "profile", "write_checkpoint"):
        if getattr(args, name):
            raise ValueError(f"the {args.suite} suite takes no --{name.replace('_', '-')}")
    if min(args.input_tokens, args.output_tokens - 1, 1 if args.requests is None else args.requests) < 1:
        raise ValueError("counts of tokens and of requests must be at least 1, and --output-tokens at least 2")

    if args.suite == "scheduling":
        from jax_moe.tools.bench import scheduling

        bench_table.show(scheduling.rows(), args.json)
    elif args.suite == "one-rank":
        _one_rank(args)
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Its devices are stand-ins.
        if local_ranks > 1:
            launcher.launch(args.argv, local_ranks)
        else:
            _ranks(args)


def _seeded_model(args: argparse.Namespace, shape: str, mesh: "Mesh | None") -> "Model":
    """With one layer of each kind."""
    from jax_moe.checkpoint import loading
    from jax_moe.tools.bench import seeded

    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        seeded.write(Path(folder), shape, _LAYER_KINDS)
        return loading.load(folder, args.dtype, args.backend, mesh)


def _ranks(args: argparse.Namespace) -> None:
    with launcher.joined(args) as mesh:
        from jax_moe.tools.bench import ranks

        assert mesh is not None
        process.allow_many_connections()
        process.switch_threads_often()
        each_rank = Case(args.requests or _STREAMS, args.input_tokens, args.output_tokens)
        bench_table.show(ranks.rows(_seeded_model(args, "tiny", mesh), mesh, each_rank), args.json)


def _one_rank(args: argparse.Namespace) -> None:
    launcher.reserve_stdout_for_results()

    from bridge.interop import on_gpu
    from jax_moe.distributed import memory
    from jax_moe.tools.bench import one_rank, seeded

    process.keep_compiled_code()
    memory.share_device()
    shape = args.shape or ("120b" if on_gpu() else "tiny")
    layers = seeded.config(shape, args.layers).num_layers

    rows = one_rank.rows(
        lambda: _seeded_model(args, shape, None), layers, args.requests or _REQUESTS, flags.engine_options(args)
    )
    bench_table.show(rows, args.json)
