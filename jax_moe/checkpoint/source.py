"""From a folder or a hub id to files on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None = None

    def fetch_weights(self, orbax: bool) -> None:
        if self.hub_id:
            # The folder is named after its commit, which keeps the weights and the config together.
            _download(self.hub_id, ["weights/*" if orbax else "*.safetensors"], revision=self.folder.name)


def locate(source: str | os.PathLike[str]) -> Source:
    """Find a checkpoint. Of a hub model, this fetches all but the weights, so that input can be checked first."""
    path = Path(source).expanduser()
    if not path.exists():
        if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
            raise FileNotFoundError(f"{source}: no such folder, and not a hub id such as openai/gpt-oss-20b")
        path = _download(source, ["*.json", "*.jinja"])
        return Source(_with_config(path), source)
    if not path.is_dir():
        raise ValueError(f"{source} is a file: give the folder that holds config.json")
    return Source(_with_config(path))


def _with_config(folder: Path) -> Path:
    for candidate in (folder, folder / "original"):
        if (candidate / "config.json").is_file():
            return candidate
    raise FileNotFoundError(f"{folder / 'config.json'} is missing")


def _download(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Subfolders hold the same weights again, in other layouts.
        ignored = [] if "/" in patterns[0] else ["*/*"]
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = " ".join(str(error).split())[:300]
        raise OSError(f"{hub_id} is not a folder here, and downloading it failed: {reason}") from error
