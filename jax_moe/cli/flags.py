"""Flags that several subcommands share."""

import argparse
import dataclasses
import re
from fractions import Fraction

from jax_moe.engine.options import EngineOptions
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.validation import flag_of

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


def size(word: str) -> int:
    """Read an integer that may have a suffix. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := _SIZE.fullmatch(word)):
        return int(word)
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(Fraction(number) * base ** (1 + "kmgt".index(suffix.lower())))


def length(word: str) -> int | None:
    return None if word.lower() in ("auto", "-1") else size(word)


def add_dtype_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float32"), default="auto", help="auto: by device")


def add_backend_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=("auto", "ogs", "torch"), default="auto", help="what runs the experts")


def add_model_flags(parser: argparse.ArgumentParser, invariant_by_default: bool = False) -> None:
    """Add the flags that choose the kernels. With `invariant_by_default`, `batch_invariant` is None unless given."""
    add_dtype_flag(parser)
    add_backend_flag(parser)
    default = "on for bfloat16 on a GPU" if invariant_by_default else "off"
    parser.add_argument(
        "--batch-invariant",
        action=argparse.BooleanOptionalAction,
        default=None if invariant_by_default else False,
        help=f"give a token the same bits in every batch; default: {default}",
    )


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat-template", metavar="FILE", help="Jinja, in place of the model's own chat format")
    parser.add_argument("--parse-special-tokens", action="store_true", help="read control tokens in a text prompt")


def add_engine_flags(parser: argparse.ArgumentParser, **defaults: str) -> None:
    group = parser.add_argument_group("engine")
    for option in dataclasses.fields(EngineOptions):
        if "help" not in option.metadata:
            continue
        flag = flag_of(option.name)
        settings = {"default": defaults.get(option.name, option.default), **option.metadata}
        if option.type is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, **settings)
        elif option.type is str:
            group.add_argument(flag, metavar="NAME", **settings)
        elif option.type == SpeculativeConfig | None:
            group.add_argument(flag, "-sc", metavar="JSON", **settings)
        elif option.type == float | None:
            group.add_argument(flag, type=float, metavar="F", **settings)
        else:
            group.add_argument(flag, type=length if option.name == "max_model_len" else size, metavar="N", **settings)


def engine_options(args: argparse.Namespace) -> EngineOptions:
    return EngineOptions.among(vars(args))
