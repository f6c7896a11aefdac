"""Rewrite a checkpoint in Orbax, or back in Hugging Face's safetensors."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a hub id")
    parser.add_argument("target", type=Path, metavar="TARGET", help="a folder that does not exist yet")
    parser.add_argument("--to", choices=("orbax", "safetensors"), help="default: the one that SOURCE is not")


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_moe.checkpoint.convert import convert

    jax.config.update("jax_platforms", "cpu")  # It only moves bytes, so it leaves the GPU to others.
    convert(args.source, args.target, args.to)
