"""Reads `--config FILE`, a YAML file whose keys are flags of `serve`."""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax_moe.cli.spellings import split_at_end_of_flags, with_dashes, with_dotted_flags_as_json
from jax_moe.textfile import JsonValue, read_text

_MAX_BYTES = 1 << 20


def with_config_flags(argv: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Return `serve`'s words with the flags of its `--config` file in front, so that the others override them."""
    words, _ = split_at_end_of_flags(argv)
    paths = [word.removeprefix("--config=") for word in words if word.startswith("--config=")]
    paths += [path for flag, path in itertools.pairwise(words) if flag == "--config"]
    if not paths:
        return list(argv)
    if len(paths) > 1:
        raise ValueError("give --config only once")

    from_file = []
    for key, flag_and_values in _flags_in(Path(paths[0])):
        if not _is_known(flag_and_values, parser):
            raise ValueError(f"--config: {paths[0]} has the key {key!r}, which is not a flag of serve")
        from_file += flag_and_values
    return [*from_file, f"--config={paths[0]}", *argv]  # `--config` ends a list that would swallow MODEL.


def _is_known(flag_and_values: list[str], parser: argparse.ArgumentParser) -> bool:
    flag, *values = with_dotted_flags_as_json(flag_and_values)
    args, unknown = parser.parse_known_args(["serve", flag, *values])
    return flag not in (*unknown, args.source)  # `argparse` takes an unknown flag for MODEL if its value has a space.


def _flags_in(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each key of the file, with the words that would say the same on the command line."""
    import yaml

    if not path.is_file():  # Each rank reads it again, so a pipe will not do.
        raise ValueError(f"--config: {path} is not a file")
    try:
        text = read_text(path, _MAX_BYTES)
        # YAML's own types would turn the key 0123 into 83, and the revision 1.10 into 1.1.
        settings, as_written = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"--config: {path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict) or "config" in settings:
        raise ValueError(f"--config: {path} must hold lines such as `max-model-len: 8192`, and name no other config")

    for key, value in settings.items():
        if value not in (None, []):
            yield key, with_dashes(_words_of(key, value, as_written.get(key, value)))
        elif key in ("api-key", "api_key"):  # A secret that a template has left out must not open the server.
            raise ValueError(f"--config: {key} is empty in {path}")


def _words_of(key: str, value: object, written: JsonValue) -> list[str]:
    if isinstance(value, bool):
        return [f"--{key}" if value else f"--no-{key}"]
    if isinstance(value, list):
        return [f"--{key}", *map(_word_of, value, written)]
    return [f"--{key}={_word_of(value, written)}"]


def _word_of(value: object, written: object) -> str:
    return json.dumps(value, default=str, skipkeys=True) if isinstance(value, dict | list) else str(written)
