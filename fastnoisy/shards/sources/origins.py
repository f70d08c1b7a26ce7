"""Where a listed image's bytes are: in a file, in a tar, or in an array of pixels."""

import errno
import io
import os
import stat
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from PIL import Image

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.images import MAX_FILE_BYTES, UnusableImageError
from fastnoisy.shards.sources.archive_folders import InArchive
from fastnoisy.shards.sources.archives import read_range
from fastnoisy.shards.sources.spool import Spool
from fastnoisy.storage.urls import Place, Url

NOWHERE = -1
"""The place of an image that is a file of its own."""
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Origin(Protocol):
    @property
    def is_remote(self) -> bool: ...

    def read(self, key: str, place: int) -> bytes:
        """Return the encoded image, or raise UnusableImageError."""

    def stamp(self, key: str, place: int) -> object:
        """Return something that is cheap to get, and changes when the image does."""


@dataclass(frozen=True)
class Files:
    """Files under `root`, and members of tars. Sources are only ever read, wherever their paths lead."""

    root: Place
    tars: list[Place] = field(default_factory=list)
    members: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))
    """For each place: the tar's number, and the member's offset and size."""
    spool: Spool | None = None
    """It stands among `tars` for the sources that were unpacked into it."""

    @property
    def is_remote(self) -> bool:
        if isinstance(self.root, InArchive):
            return isinstance(self.root.contents.stored, Url)
        return isinstance(self.root, Url)

    @cached_property
    def _prefix(self) -> str:
        return os.path.join(str(self.root), "")

    def _path(self, name: str) -> str:
        """Join as os.path does, which takes a twentieth of a small image's time."""
        return name if name.startswith("/") else self._prefix + name

    def read(self, key: str, place: int) -> bytes:
        if place != NOWHERE:
            number, offset, size = self.members[place].tolist()
            return _read_member(self.tars[number], offset, size)
        for name in _spellings(key):
            if (content := self._read_file(name)) is not None:
                return content
        raise UnusableImageError("the file is missing")

    def has(self, key: str) -> bool:
        if isinstance(self.root, Url):
            return any((self.root / name).is_file() for name in _spellings(key))
        return any(os.path.isfile(self._path(name)) for name in _spellings(key))

    def _read_file(self, name: str) -> bytes | None:
        if isinstance(self.root, InArchive):
            return self.root.read_file(name)
        try:
            if isinstance(self.root, Url):
                content = (self.root / name).read_bytes()
                _check_size(len(content))
                return content
            path = self._path(name)
            if "\0" in name or not stat.S_ISREG((status := os.stat(path)).st_mode):
                return None
            _check_size(status.st_size)
            return _read_whole(path, status.st_size)
        except PermissionError:
            raise UnusableImageError("the file's permissions forbid reading it") from None
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno in _MISSING:
                return None
            raise  # a failing disk is no fault of the image

    def stamp(self, key: str, place: int) -> object:
        if isinstance(self.root, InArchive):
            return self.root.contents.stamp
        if isinstance(self.root, Url):
            return None
        if self.spool and place != NOWHERE and self.tars[self.members[place, 0]] == self.spool.path:
            return self.spool.stamp
        try:
            status = os.stat(self._path(key) if place == NOWHERE else str(self.tars[self.members[place, 0]]))
        except (OSError, ValueError):
            return None
        return status.st_size, status.st_mtime_ns


def _spellings(key: str) -> tuple[str, ...]:
    """macOS writes accents in file names decomposed, and spreadsheets write them composed."""
    return (key,) if key.isascii() else (key, *(unicodedata.normalize(form, key) for form in ("NFC", "NFD")))


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnusableImageError(f"the file is past the limit of {MAX_FILE_BYTES} bytes")


def _read_whole(path: str, size: int) -> bytes:
    """Read a file whose size is known, in half of the system calls that `open` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.read(descriptor, size)
        while len(content) < size and (rest := os.read(descriptor, size - len(content))):
            content += rest
        return content
    finally:
        os.close(descriptor)


def _read_member(tar: Place, offset: int, size: int) -> bytes:
    _check_size(size)
    content = read_range(tar, offset, size)
    if len(content) != size:
        raise FastnoisyError(f"{tar} has changed since it was listed. Run the command again.")
    return content


@dataclass(frozen=True)
class Arrays:
    pixels: np.ndarray
    """uint8 (image, height, width), or (image, height, width, 3)."""
    is_remote = False

    def read(self, key: str, place: int) -> bytes:
        out = io.BytesIO()
        Image.fromarray(self.pixels[place]).save(out, "PNG", compress_level=1)
        return out.getvalue()

    def stamp(self, key: str, place: int) -> object:
        return int(self.pixels[place].sum())
