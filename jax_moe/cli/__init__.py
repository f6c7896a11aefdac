"""The `jax-moe` command. Each subcommand imports JAX only once its arguments and input have passed."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Sequence

from jax_moe.cli import bench, convert, doctor, generate, parity, serve

_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "convert": convert,
    "parity": parity,
    "bench": bench,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jax-moe", description="Run GPT-OSS from JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _with_dashes(argv: Sequence[str]) -> list[str]:
    """As in vLLM, a flag may be spelt with underscores."""
    flags = argv.index("--") if "--" in argv else len(argv)
    dashed = [re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), each) for each in argv[:flags]]
    return [*dashed, *argv[flags:]]


def _log_to_stderr(quiet: bool) -> None:
    for package in ("jax_moe", "bridge"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.ERROR if quiet else logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    argv = _with_dashes(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(argv, argparse.Namespace(argv=argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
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
