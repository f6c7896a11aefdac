"""From a folder or a hub id to files on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jax_moe.checkpoint import orbax
from jax_moe.checkpoint.config_file import CONFIG

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUBFOLDERS = "*/*"  # In a hub repository, they hold the same weights again, in other layouts.
_ADAPTER_CONFIG = "adapter_config.json"
_MAX_REASON = 300


@dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None = None

    def fetch_weights(self, is_orbax: bool) -> None:
        if self.hub_id is None:
            return

        # The folder is named after its commit, which keeps the weights and the config together.
        commit = self.folder.name
        if is_orbax:
            _download(self.hub_id, [f"{orbax.WEIGHTS}/*"], ignored=[], revision=commit)
        else:
            _download(self.hub_id, ["*.safetensors"], ignored=[_SUBFOLDERS], revision=commit)


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Find a checkpoint. Of a hub model, this fetches all but the weights, so that input can be checked first."""
    is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not Path(source).exists()
    if revision not in (None, "main") and not is_hub_id:
        raise ValueError(f"only a hub model has revisions, so {source} has no {revision!r:.80}")

    path = Path(source).expanduser()
    if path.is_dir():
        return Source(_folder_with_config(path))
    if path.exists():
        raise ValueError(f"{source} is a file: give the folder that holds {CONFIG}")

    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise FileNotFoundError(f"{source}: no such folder, and not a hub id such as openai/gpt-oss-20b")
    snapshot = _download(source, ["*.json", "*.jinja"], ignored=[f"{_SUBFOLDERS}.json"], revision=revision)
    return Source(_folder_with_config(snapshot), hub_id=source)


def _folder_with_config(folder: Path) -> Path:
    if (folder / _ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"{folder} holds a PEFT adapter ({_ADAPTER_CONFIG}), which is not supported: "
            "merge it into its base model, and save that in a new folder"
        )

    for candidate in (folder, folder / "original"):
        if (candidate / CONFIG).is_file():
            return candidate
    raise FileNotFoundError(f"{folder / CONFIG} is missing")


def _download(hub_id: str, patterns: list[str], ignored: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = " ".join(str(error).split())[:_MAX_REASON]
        raise OSError(f"{hub_id} is not a folder here, and downloading it failed: {reason}") from error
