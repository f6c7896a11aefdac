"""Rewrite a checkpoint in Orbax, or back in Hugging Face's safetensors, and merge an adapter into it."""

import argparse
import logging
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, a hub id, or a URL such as gs://bucket/model")
    parser.add_argument("target", metavar="TARGET", help="a folder or a URL that does not exist yet")
    parser.add_argument(
        "--to",
        choices=("orbax", "safetensors"),
        help="default: safetensors with an adapter, or else the one that SOURCE is not",
    )
    parser.add_argument(
        "--adapter", help="an adapter to put on SOURCE; SOURCE may also be an adapter that names its base"
    )
    parser.add_argument(
        "--dequantize", action="store_true", help="unpack MXFP4 experts, so that they can take an adapter"
    )
    parser.add_argument(
        "--merged-dtype",
        choices=("float32", "bfloat16"),
        help="of the matrices that take an adapter (default: float32)",
    )


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_moe.checkpoint.convert import convert

    jax.config.update("jax_platforms", "cpu")  # It computes little, so it leaves the GPU to others.
    if not args.traceback:
        _report_a_failed_write_once()
    convert(args.source, args.target, args.to, args.adapter, args.dequantize, args.merged_dtype)


def _report_a_failed_write_once() -> None:
    """Hide Orbax's echoes of an error that it raises: a log line, and writes that find their event loop closed."""
    logging.getLogger("absl").addFilter(_is_not_raised_too)
    report = sys.unraisablehook

    def report_all_but_a_closed_loop(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_all_but_a_closed_loop


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    return "_SignalingThread.run() raised an exception" not in str(record.msg)
