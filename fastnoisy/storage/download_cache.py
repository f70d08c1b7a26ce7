"""The size-bounded folder in which a node's ranks share what they download. A file's name is its checksum."""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import file_entry
from fastnoisy.storage.urls import Url

DEFAULT_GIGABYTES = 50
"""It fits on a cloud node's local disk, and holds a million images of 50 kB."""
_ROOM_LOCK = "room.lock"
_ABANDONED_AFTER = 3600
"""Seconds. No shard takes an hour to download, so an older unfinished download is that of a killed job."""


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FASTNOISY_CACHE") or home / "fastnoisy")


class Cache:
    def __init__(self) -> None:
        self.folder = cache_folder() / "downloads"
        text = os.environ.get("FASTNOISY_CACHE_GB", DEFAULT_GIGABYTES)
        try:
            self.limit = math.floor(float(text) * 1e9)
        except (ValueError, OverflowError):
            raise FastnoisyError(f"FASTNOISY_CACHE_GB must be a number of gigabytes, not {text!r}.") from None
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, entry: dict[str, Any]) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", entry["sha256"]):  # a manifest must not choose where we write
            raise FastnoisyError(f"The manifest's checksum of {entry['name']} is damaged. Restore it from a copy.")
        return self.folder / entry["sha256"]

    def fetch(self, folder: Url, entry: dict[str, Any]) -> Path:
        """Return the checked copy of a manifest's entry. Of the ranks that want it, one downloads it."""
        path = self.path(entry)
        partial = path.with_suffix(".part")
        reservation = path.with_suffix(".room")
        # Files share 256 locks, by the checksum's first byte, because a lock file can never be deleted safely.
        with FileLock(self.folder / f"{path.name[:2]}.lock"):
            with suppress(FileNotFoundError):
                os.utime(path)
                return path
            try:
                self._reserve(reservation, entry["bytes"])
                (folder / entry["name"]).download(
                    partial, lambda copy: file_entry(entry["name"], copy).items() <= entry.items()
                )
                with FileLock(self.folder / _ROOM_LOCK):
                    partial.replace(path)
                    reservation.unlink(missing_ok=True)
            finally:
                partial.unlink(missing_ok=True)
                reservation.unlink(missing_ok=True)
        return path

    def _reserve(self, reservation: Path, size: int) -> None:
        """Evict the least recently used files until `size` bytes fit. A sparse file reserves them for the download."""
        with FileLock(self.folder / _ROOM_LOCK):
            files = []
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    if path.suffix in (".part", ".room") and time.time() - status.st_mtime > _ABANDONED_AFTER:
                        path.unlink()
                    elif path.suffix in ("", ".room") and path != reservation:
                        files.append((status.st_mtime_ns, status.st_size, path))
            excess = sum(count for _, count, _ in files) + size - self.limit
            for _, count, path in sorted(files):
                if excess > 0 and not path.suffix:
                    path.unlink(missing_ok=True)
                    excess -= count
            with reservation.open("wb") as file:
                file.truncate(size)
