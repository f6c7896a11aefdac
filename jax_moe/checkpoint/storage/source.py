"""From a folder, a hub id or a URL to files on this machine."""

import fcntl
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from jax_moe.checkpoint.config_file import ADAPTER_CONFIG, CONFIG
from jax_moe.checkpoint.formats import orbax, shards
from jax_moe.checkpoint.storage import stores
from jax_moe.checkpoint.storage.staging import UNFINISHED

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUBFOLDERS = "*/*"  # In a hub repository, they hold the same weights again, in other layouts.
_ORIGINAL = "original"  # The subfolder in which OpenAI publishes its own layout.
_MAX_REASON = 300

# The objects that are fetched from a store. No name that leads out of the folder matches.
_SETTINGS = re.compile(r"[^/]+\.json|(additional_chat_templates/)?[^/]+\.jinja")
_WEIGHTS = re.compile(rf"[^/]+\.safetensors|{orbax.WEIGHTS}(/\w[^/]*)+")


@dataclass(frozen=True)
class Source:
    """A checkpoint's local folder. For a remote checkpoint, a subclass downloads into it."""

    folder: Path
    name: str  # The hub id, URL or absolute path that finds it again.

    @property
    def has_model(self) -> bool:
        return (self.folder / CONFIG).is_file()

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    def fetch_weights(self, is_orbax: bool) -> None:
        """Bring the weights into `folder`, unless they are there."""


@dataclass(frozen=True)
class _HubSource(Source):
    def fetch_weights(self, is_orbax: bool) -> None:
        # The folder is named after its commit, which keeps the weights and the config together.
        commit = self.folder.name
        if is_orbax:
            _download(self.name, [f"{orbax.WEIGHTS}/*"], ignored=[], revision=commit)
        else:
            _download(self.name, ["*.safetensors"], ignored=[_SUBFOLDERS], revision=commit)


@dataclass(frozen=True)
class _StoreSource(Source):
    """A copy of a store's folder, in a folder of the cache that is named after the objects' versions."""

    store: stores.StoreFolder
    objects: dict[str, stores.StoredObject]

    def fetch_weights(self, is_orbax: bool) -> None:
        if not is_orbax:
            shards.refuse_pickles(self.store.url, self.objects)
        self.fetch(_WEIGHTS)

    def fetch(self, pattern: re.Pattern[str]) -> None:
        names = [name for name in self.objects if pattern.fullmatch(name)]
        if not self._missing(names):
            return

        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a host download each object once.
            for name in tqdm(self._missing(names), "Downloading", unit="file", delay=1, disable=None):
                self._fetch_object(name)

    def _fetch_object(self, name: str) -> None:
        partial = self.folder / ".download"
        try:
            self.store.download(name, partial)
            if self.store.describe(name) != self.objects[name]:
                raise OSError(f"{self.store.url}/{name} changed while the checkpoint was read")

            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Find a checkpoint or an adapter. Fetch all but the weights of a remote one, so that input can be checked."""
    is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not Path(source).exists()
    if revision not in (None, "main") and not is_hub_id:
        raise ValueError(f"only a hub model has revisions, so {source} has no {revision!r:.80}")

    if stores.is_url(source):
        return _locate_in_store(stores.StoreFolder(source))

    path = Path(source).expanduser()
    if path.is_dir():
        return Source(_folder_with_config(path), str(path.resolve()))
    if path.exists():
        raise ValueError(f"{source} is a file: give the folder that holds {CONFIG}")

    stores.refuse_collapsed_url(source)
    if not is_hub_id:
        raise FileNotFoundError(f"{source}: no such folder, and not a hub id such as openai/gpt-oss-20b")
    snapshot = _download(str(source), ["*.json", "*.jinja"], ignored=[f"{_SUBFOLDERS}.json"], revision=revision)
    return _HubSource(_folder_with_config(snapshot), str(source))


def _locate_in_store(store: stores.StoreFolder) -> Source:
    objects = store.objects()
    if CONFIG not in objects and ADAPTER_CONFIG not in objects:
        if f"{_ORIGINAL}/{CONFIG}" in objects:
            return _locate_in_store(stores.StoreFolder(f"{store.url}/{_ORIGINAL}"))
        is_unfinished = any(name.startswith(UNFINISHED) for name in objects)
        cause = ": a write to it was cut off, or is still running" if is_unfinished else ""
        raise FileNotFoundError(f"{store.url}/{CONFIG} is missing{cause}")

    source = _StoreSource(_cache_folder(store.url, objects), store.url, store, objects)
    source.fetch(_SETTINGS)
    return source


def _cache_folder(url: str, objects: dict[str, stores.StoredObject]) -> Path:
    fetched = {name: objects[name] for name in objects if _SETTINGS.fullmatch(name) or _WEIGHTS.fullmatch(name)}
    digest = hashlib.sha256(json.dumps(fetched, sort_keys=True).encode()).hexdigest()

    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_home / "jax-moe-checkpoints" / url.replace("://", "/", 1) / digest[:16]


def _folder_with_config(folder: Path) -> Path:
    if (folder / ADAPTER_CONFIG).is_file():
        return folder

    for candidate in (folder, folder / _ORIGINAL):
        if (candidate / CONFIG).is_file():
            return candidate
    raise FileNotFoundError(f"{folder / CONFIG} is missing")


def _download(hub_id: str, patterns: list[str], ignored: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    from jax_moe.checkpoint.storage.hub_progress import DownloadBar

    try:
        folder = snapshot_download(
            hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=DownloadBar
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = " ".join(str(error).split())[:_MAX_REASON]
        raise OSError(f"{hub_id} is not a folder here, and downloading it failed: {reason}") from error
    return Path(folder)
