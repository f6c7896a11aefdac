"""The `jax-moe` command. Each subcommand imports JAX only once its arguments and input have passed."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from jax_moe.cli import bench, convert, generate, parity

_COMMANDS = {"generate": generate, "convert": convert, "parity": parity, "bench": bench}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-moe", description="Run GPT-OSS from JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _log_to_stderr(quiet: bool) -> None:
    for package in ("jax_moe", "bridge"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.ERROR if quiet else logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    _log_to_stderr(quiet=bool(getattr(args, "process_id", None)))
    try:
        _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, RuntimeError, FloatingPointError) as error:
        if args.traceback:
            raise
        print(f"jax-moe: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
