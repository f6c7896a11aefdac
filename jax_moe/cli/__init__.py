"""The `jax-moe` command. Each subcommand imports JAX only once its arguments and input have passed."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Protocol

from jax_moe.cli import bench, convert, doctor, generate, parity, serve, spellings, tinker
from jax_moe.cli.serve.config_file import with_config_flags
from jax_moe.version import VERSION

# The statuses that a shell reports for a command that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141
_SET_UP_LOGGERS = ("bridge.kernels", "jax_moe.engine.sizing")  # `generate` shows their notes only with --verbose.


class Command(Protocol):
    """What the module of each subcommand defines. Its docstring is the subcommand's help."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, args: argparse.Namespace) -> None: ...


_COMMANDS: dict[str, Command] = {
    "generate": generate,
    "serve": serve,
    "tinker": tinker,
    "convert": convert,
    "parity": parity,
    "bench": bench,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-moe", description="Run GPT-OSS from JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jax-moe {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the arguments. Their `argv` is for the ranks, and lacks the secrets that a `--config` file may hold."""
    words = argv = spellings.with_dashes(argv)
    parser = build_parser()
    if argv[:1] == ["serve"]:
        try:
            words = ["serve", *spellings.with_dotted_flags_as_json(with_config_flags(argv[1:], parser))]
        except (ValueError, OSError) as error:
            parser.exit(2, f"{_error_line(error)}\n")
    return parser.parse_args(words, argparse.Namespace(argv=argv))


def _error_line(error: Exception) -> str:
    return f"jax-moe: error: {' '.join(str(error).split())}"


def _log_to_stderr(errors_only: bool, verbose: bool) -> None:
    handler = logging.StreamHandler()
    if not verbose:
        handler.addFilter(lambda record: record.levelno > logging.INFO or not record.name.startswith(_SET_UP_LOGGERS))
    for package in ("jax_moe", "bridge"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.ERROR if errors_only else logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)

    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    rank = getattr(args, "process_id", None) or 0
    _log_to_stderr(errors_only=rank != 0, verbose=getattr(args, "verbose", True))

    try:
        _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        if args.traceback:
            raise
        print(_error_line(error), file=sys.stderr)
        return 1
    return 0
