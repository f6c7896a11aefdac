"""Flags that several subcommands share."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_moe.engine.sizing import Options


def add_dtype_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float32"), default="auto", help="auto: by device")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_dtype_flag(parser)
    parser.add_argument("--backend", choices=("auto", "ogs", "torch"), default="auto", help="what runs the experts")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument("--max-model-len", type=int, metavar="N", help="most tokens in a request, prompt included")
    group.add_argument("--max-num-seqs", type=int, metavar="N", help="requests that run at once")
    group.add_argument("--max-num-batched-tokens", type=int, metavar="N", help="prompt tokens in one step")
    group.add_argument("--kv-cache-bytes", type=int, metavar="N", help="default: sized from free memory")
    group.add_argument("--enforce-eager", action="store_true", help="run without CUDA graphs")
    group.add_argument("--block-size", type=int, metavar="N", help="tokens in a page of the cache; default: 128")
    group.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="default: on")


def engine_options(args: argparse.Namespace) -> "Options":
    from jax_moe.engine.sizing import Options

    names = [field.name for field in dataclasses.fields(Options)]
    return Options(**{name: getattr(args, name) for name in names if getattr(args, name, None) is not None})
