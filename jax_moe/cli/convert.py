"""Rewrite a checkpoint in Orbax, or back in Hugging Face's safetensors."""

import argparse
import logging
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, a hub id, or a URL such as gs://bucket/model")
    parser.add_argument("target", metavar="TARGET", help="a folder or a URL that does not exist yet")
    parser.add_argument("--to", choices=("orbax", "safetensors"), help="default: the one that SOURCE is not")


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_moe.checkpoint.convert import convert

    jax.config.update("jax_platforms", "cpu")  # It only moves bytes, so it leaves the GPU to others.
    if not args.traceback:
        _report_a_failed_write_once()
    convert(args.source, args.target, args.to)


def _report_a_failed_write_once() -> None:
    """Orbax raises the error, but also logs it, and closes an event loop under the writes that are still running."""
    logging.getLogger("absl").addFilter(_is_not_raised_too)
    report = sys.unraisablehook

    def report_all_but_a_closed_loop(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_all_but_a_closed_loop


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    return "_SignalingThread.run() raised an exception" not in str(record.msg)
