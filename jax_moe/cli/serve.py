"""Serve a model through OpenAI's API. The flags are vLLM's, where we have the feature."""

import argparse
import ipaddress
import logging
import os
import signal
import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING

from jax_moe.cli import flags, launcher, process

if TYPE_CHECKING:
    from jax_moe.engine.engine import Engine

logger = logging.getLogger(__name__)

_EXCHANGES = {"deepep_high_throughput": "deepep", "naive": "all_to_all", "allgather_reducescatter": "all_to_all"}
_SIGNALS = signal.SIGINT, signal.SIGTERM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--model", help="the same")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    parser.add_argument("--api-key", nargs="+", metavar="KEY", help="default: $JAX_MOE_API_KEY or $VLLM_API_KEY")
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="default: MODEL")
    parser.add_argument("--max-queued-requests", type=int, default=4096, metavar="N", help="then 429; default: 4096")
    parser.add_argument("--stall-seconds", type=float, default=60, metavar="S", help="a longer step fails /health")
    parser.add_argument("--seed", type=int, help="for requests that have none")
    parser.add_argument("--gpu-memory-utilization", type=float, metavar="F", help="JAX's share; default: 0.9")
    flags.add_model_flags(parser)
    flags.add_engine_flags(parser)
    launcher.add_flags(parser)

    group = parser.add_argument_group("vLLM's flags for what is always so")
    group.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, metavar="1")
    group.add_argument("--pipeline-parallel-size", "-pp", type=int, default=1, metavar="1")
    group.add_argument("--all2all-backend", choices=_EXCHANGES, help="as --exchange; default: $VLLM_ALL2ALL_BACKEND")
    group.add_argument("--tool-call-parser", choices=["openai"])
    group.add_argument("--reasoning-parser", choices=["openai_gptoss"])
    for name in ("enable-expert-parallel", "enable-chunked-prefill", "enable-auto-tool-choice", "async-scheduling"):
        group.add_argument(f"--{name}", action="store_true")


def _settle(args: argparse.Namespace) -> None:
    """Check the flags, and fill in those that the environment or another flag gives."""
    if (args.source is None) == (args.model is None):
        raise ValueError("give the model once, as MODEL or as --model")
    args.model = args.model or args.source
    for kind in ("tensor", "pipeline"):
        if getattr(args, f"{kind}_parallel_size") != 1:
            raise ValueError(f"--{kind}-parallel-size must be 1: for several GPUs, use --data-parallel-size")
    if not 0 <= args.port <= 65535 or args.max_queued_requests < 0 or not args.stall_seconds > 0:
        raise ValueError("--port must be from 0 to 65535, --max-queued-requests 0 or more, and --stall-seconds above 0")
    if args.gpu_memory_utilization is not None and not 0 < args.gpu_memory_utilization < 1:
        raise ValueError("--gpu-memory-utilization must be between 0 and 1")
    if args.exchange == "auto" and (name := args.all2all_backend or os.environ.get("VLLM_ALL2ALL_BACKEND")):
        if name not in _EXCHANGES:
            raise ValueError(f"VLLM_ALL2ALL_BACKEND={name} is not supported, only {', '.join(_EXCHANGES)}")
        args.exchange = _EXCHANGES[name]
    if args.api_key is None:
        args.api_key = [key for name in ("JAX_MOE_API_KEY", "VLLM_API_KEY") if (key := os.environ.get(name))][:1]
    if not all(key.strip() for key in args.api_key):
        raise ValueError("--api-key is empty")


def _bind(args: argparse.Namespace) -> socket.socket:
    """Before the model loads, so that a port in use is told at once. It refuses connections until we are ready."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {args.host}, port {args.port}: {error}") from None
    if not args.api_key and not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning("There is no --api-key, so anyone who reaches %s can use the model", args.host)
    return listener


async def _serve(args: argparse.Namespace, engine: "Engine", listener: socket.socket) -> None:
    import asyncio

    from jax_moe.server import app
    from jax_moe.server.service import ServerOptions

    limits = {"max_queued": args.max_queued_requests, "stall_seconds": args.stall_seconds}
    settings = ServerOptions(names=args.served_model_name or [args.model], api_keys=args.api_key, **limits)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    async with app.serving(engine, settings, listener):
        for number in _SIGNALS:
            loop.add_signal_handler(number, stop.set)
        logger.info("Serving %s at %s/v1", settings.names[0], app.url_of(listener))
        await stop.wait()
        logger.info("Letting the running requests finish; Ctrl-C ends them")
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(args: argparse.Namespace) -> None:
    _settle(args)
    if (count := launcher.local_ranks(args)) > 1:
        _bind(args).close()
        launcher.launch(args.argv, count, passed_on=_SIGNALS)
        return
    with ExitStack() as stack:
        if args.gpu_memory_utilization:
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(args.gpu_memory_utilization)
        mesh = stack.enter_context(launcher.joined(args))
        listener = stack.enter_context(_bind(args)) if launcher.leads(mesh) else None

        import asyncio

        from jax_moe.checkpoint import loading
        from jax_moe.engine import multi_rank

        options = flags.engine_options(args)
        process.keep_compiled_code()
        model = loading.load(args.model, args.dtype, args.backend, mesh, exchange=args.exchange)
        engine = multi_rank.engine_for(model, options, args.seed)
        engine.warm_up(progress=True)
        process.freeze_heap()
        if listener is None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Rank 0 ends the job, once its requests have finished.
            multi_rank.follow(engine)
            return
        process.allow_many_connections()
        asyncio.run(_serve(args, engine, listener))
        if isinstance(engine, multi_rank.Coordinator):
            engine.shutdown()
