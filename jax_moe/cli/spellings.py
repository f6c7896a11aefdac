"""Rewrites vLLM's spellings of flags into those that `argparse` reads."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jax_moe.textfile import JsonValue

_FLAG = re.compile(r"^--[\w-]+(?=[=.]|$)")
_DOTTED_FLAG = re.compile(r"(?P<flag>--?[a-z][a-z0-9-]*)\.(?P<keys>[^=\s+]+)(?P<is_list>\+)?(=(?P<value>.*))?", re.S)


def split_at_end_of_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    end = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:end]), list(argv[end:])


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Return the words with dashes for the underscores in the names of flags."""
    words, rest = split_at_end_of_flags(argv)
    return [_FLAG.sub(lambda match: match[0].replace("_", "-"), word) for word in words] + rest


def value_of(word: str) -> JsonValue:
    """Return what the word means as JSON, or else the word."""
    try:
        return None if word == "None" else json.loads(word)
    except (ValueError, RecursionError):
        return word


def with_dotted_flags_as_json(argv: Sequence[str]) -> list[str]:
    """Turn `--flag.a.b 1 --flag.c+ x,y` into `--flag={"a": {"b": 1}, "c": ["x", "y"]}`."""
    words, rest = split_at_end_of_flags(argv)
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}

    remaining = iter(words)
    for word in remaining:
        match = _DOTTED_FLAG.fullmatch(word)
        if match is None:
            plain.append(word)
            continue

        text = next(remaining, None) if match["value"] is None else match["value"]
        if text is None:
            raise ValueError(f"{word} needs a value")
        *parents, key = match["keys"].split(".")
        node = objects.setdefault(match["flag"], {})
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise ValueError(f"{word}: {parent} has a value already")
        node[key] = text.split(",") if match["is_list"] else value_of(text)

    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()] + rest
