"""Temporary files that the processes of one node map together. A file lasts as long as one of them maps it.

Each process holds a shared lock on the files that it maps, and the operating system frees that lock however the process
ends. So a file that nobody holds is a leftover, and is never trusted.
"""

import fcntl
import hashlib
import mmap
import os
import socket
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import entries, local_copy
from fastnoisy.storage.urls import Place, Url

_LOCK = "lock"


class NoRoomError(OSError):
    """The node's temporary folder cannot take a file."""


class Mapping(mmap.mmap):
    file: "NodeFile"


class NodeFile:
    """The file that has this key. The first process to ask for it calls `fill`, and the others wait for that."""

    def __init__(self, key: str, size: int, fill: Callable[[BinaryIO], None]) -> None:
        folder = _folder()
        path = folder / hashlib.sha256(key.encode()).hexdigest()
        self.path = path
        self.size = size
        with FileLock(folder / _LOCK, is_singleton=True):  # reentrant, since `fill` may need another file
            for other in folder.iterdir():
                if other.name != _LOCK:
                    _remove_if_unheld(other)
            try:
                self._file = _held(path, "rb+")
                self.is_new = False
            except FileNotFoundError:
                self._file = _create(path, size, fill)
                self.is_new = True
        weakref.finalize(self, _release, self._file, path, os.getpid())

    def map(self, access: int) -> Mapping:
        mapping = Mapping(self._file.fileno(), self.size, access=access)
        mapping.file = self
        return mapping


@contextmanager
def node_copy(path: Place) -> Iterator[Path]:
    """Like `local_copy`, for an object that never changes. The node's ranks that are in the block share a download."""
    if isinstance(path, Url) and (size := entries(path.parent).get(path.name)):
        try:
            file = NodeFile(str(path), size, lambda file: path.download(Path(file.name)))
        except NoRoomError as error:
            raise FastnoisyError(f"{path} cannot be downloaded ({error}). Set TMPDIR to a roomy disk.") from error
        yield file.path
        return
    with local_copy(path) as local:
        yield local


def _folder() -> Path:
    """The host is in the name, since TMPDIR may be on a shared file system whose locks hold within one node only."""
    try:
        folder = Path(tempfile.gettempdir()) / f"fastnoisy-arrays-{os.getuid()}-{socket.gethostname()}"
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise NoRoomError(str(error)) from error
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise NoRoomError(f"{folder} is not this user's own folder")
    return folder


def _held(path: Path, mode: str) -> BinaryIO:
    file = open(path, mode)  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_SH)
    if not path.exists():  # its last user has just removed it
        file.close()
        raise FileNotFoundError(path)
    return file  # type: ignore[return-value]


def _create(path: Path, size: int, fill: Callable[[BinaryIO], None]) -> BinaryIO:
    unfinished = path.with_suffix(".unfinished")
    try:
        file = _reserve(unfinished, size)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise NoRoomError(f"{path.parent} cannot take them: {error.strerror}") from error
    try:
        fill(file)
        file.flush()
        unfinished.replace(path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        file.close()
        raise
    return file


def _reserve(path: Path, size: int) -> BinaryIO:
    """Take the room now. A write through a mapping would learn of a full disk by SIGBUS."""
    file = _held(path, "wb+")
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError:
        file.close()
        raise
    return file


def _release(file: BinaryIO, path: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked worker shares its parent's lock
        return
    fcntl.flock(file, fcntl.LOCK_UN)
    file.close()
    _remove_if_unheld(path)


def _remove_if_unheld(path: Path) -> None:
    is_ours = len(path.stem) == 2 * hashlib.sha256().digest_size
    with suppress(OSError), path.open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_ours:
            path.unlink()
