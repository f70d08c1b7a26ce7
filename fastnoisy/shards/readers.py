"""Reading byte ranges of shards, from a file system or from object storage."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastnoisy.storage.download_cache import Cache
from fastnoisy.storage.files import sha256
from fastnoisy.storage.urls import Url

_DOWNLOADS = 4
_AHEAD = 8


def read_range(path: str, offset: int, length: int) -> np.ndarray:
    """Return up to `length` bytes.

    The file is opened for each read. That costs microseconds, and unlike a mapping of every shard it neither runs into
    the limit on open files nor grows the resident set.
    """
    encoded = np.empty(length, np.uint8)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return encoded[: os.preadv(descriptor, [encoded.data], offset)]
    finally:
        os.close(descriptor)


class LocalReader:
    def __init__(self, folder: Path, shards: list[dict[str, Any]]) -> None:
        self._folder = folder
        self._paths = [os.path.join(folder, shard["name"]) for shard in shards]  # pathlib is slow for 100,000 shards

    def read(self, shard: int, offset: int, length: int) -> np.ndarray:
        return read_range(self._paths[shard], offset, length)

    read_again = read

    def open(self, entry: dict[str, Any]) -> BinaryIO:
        return (self._folder / entry["name"]).open("rb")


class RemoteReader:
    """Downloads the shards that it is told to expect, a little ahead and each once. All else it reads by range.

    So a few scattered samples do not cost their whole shards, and too small a cache is slow, but never thrashes.
    """

    def __init__(self, folder: Url, shards: list[dict[str, Any]]) -> None:
        self._folder = folder
        self._shards = shards
        self.cache = Cache()
        self._paths = [str(self.cache.path(shard)) for shard in shards]
        self._pool = ThreadPoolExecutor(_DOWNLOADS, "download")
        self._lock = threading.Lock()
        self._turns: dict[int, int] = {}
        self._queue: list[int] = []
        self._downloads: list[Future] = []
        self._checked: set[tuple[str, int]] = set()
        """The checksum and the inode of each cached file that `open` has found whole."""

    def __reduce__(self) -> tuple[type, tuple]:
        """A DataLoader's spawned worker starts with threads and downloads of its own."""
        return RemoteReader, (self._folder, self._shards)

    def open(self, entry: dict[str, Any]) -> BinaryIO:
        """Return a whole file, checked. It stays readable if another rank then takes it out of the cache."""
        while True:
            path = self.cache.fetch(self._folder, entry)
            with suppress(FileNotFoundError):
                identity = entry["sha256"], path.stat().st_ino
                if identity in self._checked or sha256(path) == entry["sha256"]:
                    self._checked.add(identity)
                    return path.open("rb")
                path.unlink()

    def expect(self, shards: Sequence[int]) -> None:
        """Name the shards that are worth downloading, in the order of their first use."""
        with self._lock:
            self._queue = [shard for shard in shards if self._shards[shard]["bytes"] <= self.cache.limit]
            self._turns = {shard: turn for turn, shard in enumerate(self._queue)}
            self._downloads = []

    def read(self, shard: int, offset: int, length: int) -> np.ndarray:
        if download := self._download(shard):
            download.result()
        with suppress(FileNotFoundError):
            return read_range(self._paths[shard], offset, length)
        return self.read_again(shard, offset, length)

    def read_again(self, shard: int, offset: int, length: int) -> np.ndarray:
        """Read from the store, whatever the cache has."""
        content = (self._folder / self._shards[shard]["name"]).read_range(offset, length)
        return np.frombuffer(bytearray(content), np.uint8)

    def _download(self, shard: int) -> Future | None:
        with self._lock:
            if (turn := self._turns.get(shard)) is None:
                return None
            ahead = min(_AHEAD, self.cache.limit // self._shards[shard]["bytes"] // 8)
            for next_shard in self._queue[len(self._downloads) : turn + 1 + ahead]:
                self._downloads.append(self._pool.submit(self.cache.fetch, self._folder, self._shards[next_shard]))
            return self._downloads[turn]
