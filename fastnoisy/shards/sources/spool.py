"""The temporary file for sources that cannot be read at random: compressed tars, and Parquet files of images.

Shards are shuffled, so their images are wanted in any order. One file has no paths that could lead out of it.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.urls import Place

MAX_EXPANSION = 200
"""How many times its own size an archive may unpack to. Images barely compress, and a deflate bomb reaches 1,000."""
ALWAYS_ALLOWED_BYTES = 256 * 2**20
"""A small archive is harmless, however well it is compressed."""
_DISK_SHARE = 0.95
"""Of the free space. The rest is left to other programs."""


def check_expansion(source: Place, packed: int, unpacked: int) -> None:
    if unpacked > max(MAX_EXPANSION * packed, ALWAYS_ALLOWED_BYTES):
        raise FastnoisyError(
            f"{source} unpacks to more than {MAX_EXPANSION} times its size, which is past the limit. "
            "If you trust it, unpack it yourself, and name the folder."
        )


def stamp_of(file: Place) -> tuple[int, int] | None:
    """Return what changes when a local file does."""
    if not isinstance(file, Path):
        return None
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class Spool:
    """It vanishes with this object. On Linux it has no name, so that not even a killed job leaves it behind."""

    def __init__(self) -> None:
        self._file: Any
        if os.path.isdir("/proc/self/fd"):  # forked workers inherit the descriptor
            self._file = tempfile.TemporaryFile(prefix="fastnoisy-")  # noqa: SIM115
            self.path = Path(f"/proc/self/fd/{self._file.fileno()}")
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="fastnoisy-")  # noqa: SIM115
            self.path = Path(self._file.name)
        weakref.finalize(self, self._file.close)
        self.size = 0
        self.stamp = 0
        """It changes when a source does."""

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker reads the file by its path."""
        return self.__dict__ | {"_file": None}

    def append(self, source: Place, packed: int, chunks: Iterable[Any]) -> None:
        """Write the buffers that come out of a source of `packed` bytes."""
        folder = tempfile.gettempdir()
        room = _DISK_SHARE * shutil.disk_usage(folder).free
        written = 0
        for chunk in chunks:
            written += len(chunk)
            check_expansion(source, packed, written)
            if written > room:
                raise FastnoisyError(f"{folder} has no room to unpack {source}. Set TMPDIR to a folder that has.")
            self._file.write(chunk)
        self._file.flush()
        self.size += written
        self.stamp = hash((self.stamp, stamp_of(source) or 0))
