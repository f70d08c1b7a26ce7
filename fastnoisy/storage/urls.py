"""Objects in S3, GCS and other fsspec stores. Every call is retried, and a failure never reads as an absent file.

`Url` is not universal-pathlib's `UPath`, because these were measured with its 0.3.11 against moto's S3 server:

- `is_file()` returns False on a 403 or a 500. An outage would look like an empty folder, free to be written over.
- `unlink()` treats the name as a glob. Asked for `[b].jpg`, it deletes `b.jpg`.
- A path keeps its connection, and raises "not fork-safe" in the worker processes that `shard` forks.
- A join takes 70 times as long, and the import would add a quarter to `fastnoisy --help`.

Every method that we call would need an override, so `Url` calls fsspec itself.
"""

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
"""Seconds before each retry. The client's own retries are over in seconds; these outlast an outage of half a minute."""
_CONNECTIONS = 32
"""Threads that wait for the store at once. A small request's time is nearly all latency."""
_PERMANENT_ERRORS = (
    "NoCredentialsError",
    "PartialCredentialsError",
    "ParamValidationError",
    "PermissionError",
    "ImportError",
)
"""A retry cannot mend these. They go by name, because botocore is an optional dependency."""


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
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> "Url":
        return self / ".."

    def resolve(self) -> "Url":
        return self

    def call(self, action: Callable[[Any, str], T]) -> T:
        """Return `action(file_system, path)`, with retries after any error that may be transient."""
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
                if pause is None or type(error).__name__ in _PERMANENT_ERRORS:
                    fix = "Check the network, the credentials and that fastnoisy's `s3` or `gcs` extra is installed."
                    raise FastnoisyError(f"{self} cannot be reached: {error or repr(error)}. {fix}") from error
                time.sleep(pause)
        raise AssertionError

    def _kind(self) -> str | None:
        """Return "file", "directory" or None. fsspec's own `isfile` and `isdir` turn errors into False."""
        try:
            return self.call(lambda fs, path: fs.info(path)["type"])
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def read_bytes(self) -> bytes:
        return self.read_start(None)

    def read_start(self, size: int | None) -> bytes:
        """Return the first `size` bytes, or all. Asking for a range spares the HEAD request that s3fs makes first."""

        def read(fs: Any, path: str) -> bytes:
            try:
                return fs.cat_file(path, start=0, end=size)
            except FileNotFoundError:
                raise
            except Exception:
                if fs.size(path) == 0:  # a store refuses any range of an empty object
                    return b""
                raise

        return self.call(read)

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
            folder = path.strip("/")
            sizes = {}
            for entry in found:
                is_folder_marker = entry["name"].endswith("/")  # the empty object that a web console makes
                if entry["name"].strip("/") == folder or (deep and is_folder_marker):
                    continue
                name = entry["name"].strip("/").removeprefix(f"{folder}/")
                sizes[name] = entry["size"] if entry["type"] == "file" else None
            return sizes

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
    """Return a Url for text such as "s3://bucket/key", and a Path for anything else."""
    if isinstance(place, str) and (match := re.fullmatch(r"([a-z][a-z0-9+]+)://(.+?)/*", place)):
        return Path(match[2]) if match[1] == "file" else Url(f"{match[1]}://{match[2]}")
    return place if isinstance(place, Url) else Path(place)


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map in threads, to hide a store's latency."""
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(function, items))
