"""The flags of `serve`, and their checks."""

import argparse
import json
import logging
import os
import re

from jax_moe.cli import flags, launcher, listening
from jax_moe.cli.serve import vllm_flags
from jax_moe.engine.options import EngineOptions
from jax_moe.server.options import FLAG_FIELDS, RUNTIME_LORA_VARIABLE, ServerOptions
from jax_moe.text.encoder import read_chat_template
from jax_moe.textfile import parse_object
from jax_moe.validation import flag_of

logger = logging.getLogger(__name__)

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="a folder, a hub id or a URL")
    parser.add_argument("--model", help="the same")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    listening.add_flags(parser)
    parser.add_argument("--api-key", nargs="+", metavar="KEY", help="default: $JAX_MOE_API_KEY or $VLLM_API_KEY")
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="default: MODEL")
    parser.add_argument("--allowed-origins", nargs="+", default=[], metavar="ORIGIN", help="for CORS; default: none")
    for option in FLAG_FIELDS:
        meaning = f"{option.metadata['help']}; default: %(default)s"
        kind = flags.size if option.type is int else option.type
        parser.add_argument(flag_of(option.name), type=kind, default=option.default, metavar="N", help=meaning)
    parser.add_argument("--seed", type=int, help="for requests that have none")
    flags.add_model_flags(parser)
    flags.add_prompt_flags(parser)
    flags.add_engine_flags(parser)
    launcher.add_flags(parser)

    group = parser.add_argument_group("adapters")
    group.add_argument("--lora-modules", nargs="+", default=[], metavar="NAME=PATH", help="serve each as a model")
    group.add_argument("--enable-lora", action=argparse.BooleanOptionalAction, help="implied by --lora-modules")
    group.add_argument("--max-loras", type=int, metavar="N", help="that run at once; default: 64 / the highest rank")
    group.add_argument(
        "--max-lora-rank", type=int, default=EngineOptions.max_lora_rank, metavar="N", help="default: %(default)s"
    )
    vllm_flags.add(parser)


def _api_keys(args: argparse.Namespace) -> list[str]:
    keys = args.api_key
    if keys is None:
        key = os.environ.get("JAX_MOE_API_KEY") or os.environ.get("VLLM_API_KEY")
        keys = [key] if key else []
    if not all(key.strip() for key in keys):
        raise ValueError("--api-key is empty")
    return keys


def _allowed_origins(words: list[str]) -> list[str]:
    """Return the checked origins. They may also come as one JSON list, as in vLLM."""
    origins = words
    if len(words) == 1 and words[0].startswith("["):
        try:
            origins = json.loads(words[0])
        except ValueError as error:
            raise ValueError(f"--allowed-origins is not a valid JSON list: {error}") from None

    origins = [str(origin).lower().removesuffix("/") for origin in origins]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise ValueError(f"--allowed-origins takes * or origins such as http://localhost:3000, not {origin!r}")
    return origins


def _name_and_path(word: str) -> tuple[str, str]:
    name, _, path = word.partition("=")
    if word.startswith("{"):
        module = parse_object(word, "--lora-modules")
        if others := module.keys() - {"name", "path", "base_model_name"}:
            raise ValueError(f"--lora-modules has no key {min(others)!r}")
        name, path = module.get("name", ""), module.get("path", "")

    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise ValueError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path, not {word!r}")
    return name, path


def _lora_modules(args: argparse.Namespace) -> dict[str, str]:
    """Return each adapter's path, by its name."""
    if args.enable_lora is False and args.lora_modules:
        raise ValueError("--lora-modules contradicts --no-enable-lora")

    modules: dict[str, str] = {}
    for word in args.lora_modules:
        name, path = _name_and_path(word)
        if name in modules or name in (args.served_model_name or [args.model]):
            raise ValueError(f"--lora-modules: the name {name!r} is taken")
        modules[name] = path
    return modules


def resolve(args: argparse.Namespace) -> None:
    """Check the flags, and leave each setting in one attribute of `args`, however it was given."""
    has_both = args.source is not None and args.model is not None
    if not (args.source or args.model) or (has_both and args.config is None):
        raise ValueError("give the model once, as MODEL or as --model")
    listening.check_flags(args)

    args.model = args.source or args.model  # MODEL overrides that of a --config file.
    args.lora_modules = _lora_modules(args)
    args.enable_lora = bool(args.enable_lora or args.lora_modules)
    args.api_key = _api_keys(args)
    vllm_flags.resolve(args)
    flags.engine_options(args)


def server_options(args: argparse.Namespace) -> ServerOptions:
    # As in vLLM, the operator must allow this, since a client then names the paths that the server reads.
    allows_updates = vllm_flags.is_on(RUNTIME_LORA_VARIABLE)
    if allows_updates and not args.enable_lora and launcher.local_ranks(args) == 1:  # Otherwise rank 0 warns.
        logger.warning("%s has no effect without --enable-lora", RUNTIME_LORA_VARIABLE)

    return ServerOptions(
        names=args.served_model_name or [args.model],
        adapters=args.lora_modules,
        updates_adapters=allows_updates and args.enable_lora,
        api_keys=args.api_key,
        allowed_origins=_allowed_origins(args.allowed_origins),
        chat_template=read_chat_template(args.chat_template),
        parse_special_tokens=args.parse_special_tokens,
        **{option.name: getattr(args, option.name) for option in FLAG_FIELDS},
    )
