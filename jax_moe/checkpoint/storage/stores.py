"""Folders in object stores, reached through fsspec, as Orbax's path library reaches them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

# The schemes that `etils.epath` takes, and the package that each needs.
_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "xet_hash")  # Each store has some of them.
_MAX_REASON = 300


class StoredObject(NamedTuple):
    size: int
    version: str  # Changes whenever the object does.

    @classmethod
    def of(cls, details: dict[str, Any]) -> "StoredObject":
        return cls(details["size"], repr([details.get(field) for field in _VERSION_FIELDS]))


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.fullmatch(os.fspath(path)) is not None


def refuse_collapsed_url(path: str | os.PathLike[str]) -> None:
    scheme, colon, rest = os.fspath(path).partition(":/")
    if colon and scheme in _PACKAGES:
        raise ValueError(f"{path} has lost a slash, as a pathlib.Path does: give the string '{scheme}://{rest}'")


class StoreFolder:
    """The objects under one URL. Names are relative to it, and never patterns. Every failure is an `OSError`."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        scheme, _, path = os.fspath(url).partition("://")
        if scheme not in _PACKAGES:
            supported = ", ".join(f"{name}://" for name in _PACKAGES)
            raise ValueError(f"{url}: the scheme {scheme}:// is not supported, only {supported} and local folders")

        self._root = path.rstrip("/")
        self.url = f"{scheme}://{self._root}"
        if {"", ".", ".."} & set(self._root.split("/")):
            raise ValueError(f"{url} must name a bucket, and no part of it may be empty, '.' or '..'")

        try:
            client_class = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise ImportError(f"{url}: {scheme}:// needs a package: pip install {_PACKAGES[scheme]}") from error
        with self._failing_to("reach"):
            self._client = client_class()

    def objects(self) -> dict[str, StoredObject]:
        with self._failing_to("list"):
            self._client.invalidate_cache()  # Other processes write too.
            listing = self._client.find(self.url, detail=True)

        # A name that ends in a slash is how a store's console marks an empty folder.
        paths = [path for path in listing if not path.endswith("/")]
        return {path.removeprefix(f"{self._root}/"): StoredObject.of(listing[path]) for path in paths}

    def describe(self, name: str) -> StoredObject:
        """Ask the store for an object's present size and version."""
        with self._failing_to(f"look up {name} in"):
            self._client.invalidate_cache()
            return StoredObject.of(self._client.info(f"{self.url}/{name}"))

    def download(self, name: str, path: Path) -> None:
        with self._failing_to(f"download {name} to {path.parent} from"):
            self._client.get_file(f"{self.url}/{name}", str(path))

    def upload(self, path: Path, name: str) -> None:
        with self._failing_to("write"):
            self._client.put_file(str(path), f"{self.url}/{name}")

    def remove(self, name: str) -> None:
        with self._failing_to(f"remove {name} from"):
            self._client.rm_file(f"{self.url}/{name}")

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has errors of its own.
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON]
            raise OSError(f"cannot {action} {self.url}: {reason}") from error
