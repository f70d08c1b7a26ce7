"""Files in object storage, through fsspec. Each call is retried, and a failure never reads as an absent file."""

import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fastnoisy.errors import FastnoisyError

T = TypeVar("T")
R = TypeVar("R")

PAUSES = (0.5, 2.0, 8.0, 20.0)
"""Seconds before each retry. They come on top of the client library's own."""
_CONNECTIONS = 32
_FINAL = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "PermissionError", "ImportError")


@dataclass(frozen=True, order=True)
class Url:
    """The part of pathlib's interface that makes sense for an object. It holds no connection, so it survives a fork."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        scheme, _, path = self.text.partition("://")
        return Url(f"{scheme}://{posixpath.normpath(f'{path}/{name}')}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> "Url":
        return self / ".."

    def resolve(self) -> "Url":
        return self

    def call(self, action: Callable[[Any, str], T]) -> T:
        """Return `action(file_system, path)`, trying again after any failure that may pass."""
        import fsspec

        scheme, _, rest = self.text.partition("://")
        bucket, slash, key = rest.partition("/")
        if scheme not in fsspec.available_protocols():
            raise FastnoisyError(f"{self} is no kind of URL that fsspec knows. Use s3:// or gs://.")
        for pause in (*PAUSES, None):
            try:
                # Only the bucket is parsed, because fsspec would read a "::" in a file's name as a chain of URLs.
                file_system, root = fsspec.url_to_fs(f"{scheme}://{bucket}", use_listings_cache=False)
                return action(file_system, root + slash + key)
            except (FileNotFoundError, FastnoisyError):
                raise
            except Exception as error:  # each store's client has its own types
                if pause is None or type(error).__name__ in _FINAL:
                    fix = "Check the network, the credentials and that fastnoisy's `s3` or `gcs` extra is installed."
                    raise FastnoisyError(f"{self} cannot be reached: {error or repr(error)}. {fix}") from error
                time.sleep(pause)
        raise AssertionError

    def _kind(self) -> str | None:
        try:
            return self.call(lambda fs, path: fs.info(path)["type"])
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def read_bytes(self) -> bytes:
        return self.call(lambda fs, path: fs.cat_file(path))

    def read_range(self, start: int, size: int) -> bytes:
        return self.call(lambda fs, path: fs.cat_file(path, start=start, end=start + size))

    def write_bytes(self, content: bytes) -> None:
        self.call(lambda fs, path: fs.pipe_file(path, content))

    def unlink(self, missing_ok: bool = True) -> None:
        if self.is_file():
            self.call(lambda fs, path: fs.rm_file(path))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Do nothing: a prefix exists once an object does."""

    def sizes(self, *, deep: bool) -> dict[str, int | None]:
        """Return the size of each object by its relative path, with None for a folder if not `deep`."""

        def listing(fs: Any, path: str) -> dict[str, int | None]:
            found = fs.find(path, detail=True).values() if deep else fs.ls(path, detail=True)
            prefix = path.strip("/") + "/"
            named = ((entry["name"].lstrip("/").removeprefix(prefix), entry) for entry in found)
            return {
                name.rstrip("/"): entry["size"] if entry["type"] == "file" else None
                for name, entry in named
                if entry["name"].strip("/") != path.strip("/") and not (deep and name.endswith("/"))
            }

        try:
            return self.call(listing)
        except FileNotFoundError:
            return {}

    def download(self, target: Path, is_whole: Callable[[Path], bool] | None = None) -> None:
        """Copy the object to a file. A copy that is cut short, or that `is_whole` refuses, is fetched again."""

        def fetch(fs: Any, path: str) -> None:
            fs.get_file(path, str(target))
            if not (is_whole(target) if is_whole else target.stat().st_size == fs.size(path)):
                raise OSError("its bytes do not match their size or checksum")

        self.call(fetch)

    def upload(self, source: Path) -> None:
        self.call(lambda fs, path: fs.put_file(str(source), path))


Place = Path | Url
PathLike = str | os.PathLike[str] | Url


def locate(place: PathLike) -> Place:
    if isinstance(place, str) and (match := re.fullmatch(r"([a-z][a-z0-9+]+)://(.+?)/*", place)):
        return Path(match[2]) if match[1] == "file" else Url(f"{match[1]}://{match[2]}")
    return place if isinstance(place, Url) else Path(place)


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map in threads, to hide a store's latency."""
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(function, items))
