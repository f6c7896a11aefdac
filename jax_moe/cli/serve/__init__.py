"""Serve a model through OpenAI's API. The flags are vLLM's, where we have the feature."""

import argparse
import dataclasses
import ipaddress
import logging
import signal
import socket
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING

from jax_moe.cli import flags, launcher, listening, process
from jax_moe.cli.serve import arguments
from jax_moe.server.options import ServerOptions

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jax_moe.engine.engine import Engine

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRAMMAR_SECONDS = 0.2  # The most that grammars may add to one step, for which every client's stream waits.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add(parser)


def _bind(args: argparse.Namespace) -> socket.socket:
    listener = listening.bind(args)
    if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("There is no --api-key, so anyone who reaches %s can use the model", args.host)
    return listener


def _load_engine(args: argparse.Namespace, mesh: "Mesh | None") -> "Engine":
    from jax_moe.checkpoint import loading
    from jax_moe.distributed import memory
    from jax_moe.engine.engine import Engine

    options = dataclasses.replace(flags.engine_options(args), favours_latency=True)
    process.keep_compiled_code()
    memory.share_device_with_engine(options.gpu_memory_utilization)
    model = loading.load(
        args.model,
        args.dtype,
        args.backend,
        mesh,
        exchange=args.exchange,
        revision=args.revision,
        batch_invariant=options.invariance_for(args.batch_invariant),
    )

    engine = Engine(model, options, args.seed)
    for path in args.lora_modules.values():  # Report a bad adapter before the long warm-up.
        engine.read_adapter(path)
    return engine


def _warm_up(engine: "Engine") -> None:
    if engine.ranks.size > 1:
        logger.info("There are %d ranks, in expert groups of %d", engine.ranks.size, engine.group.size)
    logger.info("Compiling every shape of step, which can take minutes")
    engine.warm_up(progress=True)
    engine.constraints.grammars.time.limit = _GRAMMAR_SECONDS
    with suppress(ValueError):  # Then a request that needs a grammar gets the error.
        engine.constraints.grammars.load()
    process.freeze_heap()


def _run_rank_0(args: argparse.Namespace, options: ServerOptions, mesh: "Mesh | None") -> None:
    """Run rank 0. It starts the front end first, so that the front end and the engine get ready side by side."""
    from jax_moe.server import process as front_ends

    process.allow_many_connections()
    other_ranks = [] if mesh is None else list(_connect_ranks().values())
    with front_ends.started(_bind(args), other_ranks) as front_end:
        from jax_moe.frontend.worker import Worker

        engine = _load_engine(args, mesh)
        front_end.link.send(front_ends.Setup(options, engine.info))
        _warm_up(engine)

        def drain(number: int, frame: FrameType | None) -> None:
            front_end.process.terminate()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A further Ctrl-C ends the running requests.

        for number in _SIGNALS:
            signal.signal(number, drain)
        Worker(engine, front_end.link).run()


def _run_other_rank(args: argparse.Namespace, mesh: "Mesh | None") -> None:
    from jax_moe.frontend.link import Link
    from jax_moe.frontend.worker import Worker
    from jax_moe.server.process import PEER

    link = Link(_connect_ranks()[0], PEER)
    engine = _load_engine(args, mesh)
    _warm_up(engine)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The front end ends the job, once its requests have finished.
    Worker(engine, link).run()


def _connect_ranks() -> dict[int, socket.socket]:
    from jax_moe.distributed import sockets  # This imports JAX, for which a lone rank's front end should not wait.

    return sockets.connect()


def run(args: argparse.Namespace) -> None:
    arguments.resolve(args)
    options = arguments.server_options(args)

    local_ranks = launcher.local_ranks(args)
    if local_ranks > 1:
        _bind(args).close()
        launcher.launch(args.argv, local_ranks, passed_on=_SIGNALS)
        return

    process.collect_seldom()
    with launcher.joined(args) as mesh:
        if launcher.leads(mesh):
            _run_rank_0(args, options, mesh)
        else:
            _run_other_rank(args, mesh)
