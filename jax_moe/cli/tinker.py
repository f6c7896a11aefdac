"""Train and sample adapters through Tinker's API, for its SDK and its cookbook."""

import argparse
import asyncio
import importlib.util
import logging
import os
import secrets
import signal
import socket
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from jax_moe.cli import flags, listening, process
from jax_moe.sampling_params import LogprobsMode

if TYPE_CHECKING:
    from jax_moe.tinker.service import Service

logger = logging.getLogger(__name__)

_KEY_PREFIX = "tml-"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a hub id or a URL")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    listening.add_flags(parser)
    parser.add_argument("--api-key", metavar="KEY", help="default: $TINKER_API_KEY, or else a new one, which is shown")
    parser.add_argument("--served-model-name", metavar="NAME", help="the base_model of clients; default: MODEL")
    parser.add_argument(
        "--checkpoint-dir", type=Path, default="tinker-checkpoints", metavar="DIR", help="default: %(default)s"
    )
    flags.add_model_flags(parser, invariant_by_default=True)
    flags.add_engine_flags(parser, logprobs_mode="processed_logprobs")


def check_installed() -> None:
    if importlib.util.find_spec("tinker") is None:
        raise ImportError("Tinker's SDK is missing: in jax-moe's folder, run pip install '.[tinker]'")


def run(args: argparse.Namespace) -> None:
    check_installed()
    given_key = os.environ.get("TINKER_API_KEY") if args.api_key is None else args.api_key
    if given_key is not None and not given_key.startswith(_KEY_PREFIX):
        raise ValueError(f"the API key must begin with {_KEY_PREFIX}, since the SDK sends no other")
    listening.check_flags(args)
    options = flags.engine_options(args)
    if not LogprobsMode(options.logprobs_mode).is_normalised:
        raise ValueError("Tinker's clients take logprobs, so --logprobs-mode cannot ask for logits")

    args.batch_invariant = options.invariance_for(args.batch_invariant)

    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.distributed import memory
    from jax_moe.engine.fp8_experts import with_activation_dtype
    from jax_moe.engine.sizing import cache_dtype
    from jax_moe.tinker.checkpoints import Checkpoints
    from jax_moe.tinker.service import Service

    process.allow_many_connections()
    process.keep_compiled_code()
    with listening.bind(args) as listener, closing(Checkpoints(args.checkpoint_dir)) as checkpoints:
        if options.gpu_memory_utilization:
            memory.share_device_with_engine(options.gpu_memory_utilization)
        checkpoint = Checkpoint(args.model, args.revision)
        model = loading.build(checkpoint, args.dtype, args.backend, batch_invariant=args.batch_invariant)
        # The engine starts only with the first sample, which is late for a refusal.
        cache_dtype(model, options)
        with_activation_dtype(model, options)
        service = Service(model, args.served_model_name or args.model, options, checkpoints)
        asyncio.run(_serve(service, listener, given_key))


async def _serve(service: "Service", listener: socket.socket, given_key: str | None) -> None:
    from jax_moe.server.app import stop_on, url_of
    from jax_moe.tinker.http.app import serving

    key = given_key or _KEY_PREFIX + secrets.token_urlsafe(24)
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    stop = stop_on(*_SIGNALS) if is_under_nohup else stop_on(*_SIGNALS, signal.SIGHUP)

    async with serving(service, listener, key):
        logger.info("Serving %s, with its checkpoints in %s", service.name, service.checkpoints.folder)
        logger.info("export TINKER_BASE_URL=%s%s", url_of(listener), "" if given_key else f" TINKER_API_KEY={key}")
        await stop.wait()

        logger.info("Saving the steps that clients have not saved. Press Ctrl-C again to quit without them")
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
