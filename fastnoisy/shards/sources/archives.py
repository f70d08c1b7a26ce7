"""Listing the members of tars, so that they can be read in place. A compressed tar is first copied to a spool."""

import bz2
import gzip
import lzma
import os
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.names import is_clutter
from fastnoisy.shards.sources.spool import Spool
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1A" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
}
"""By the first bytes of the file, since a name may lie."""
_CHUNK_BYTES = 2**20


class Tar(NamedTuple):
    """A tar, and where its uncompressed bytes are."""

    path: Place
    stored: Place
    start: int = 0
    end: int | None = None


class Member(NamedTuple):
    name: str
    offset: int
    size: int


class Archive(NamedTuple):
    members: list[Member]
    damage: str | None
    file: BinaryIO

    def read(self, member: Member) -> bytes:
        self.file.seek(member.offset)
        return self.file.read(member.size)


def read_range(file: Place, offset: int, size: int) -> bytes:
    """Return up to `size` bytes. Threads and forked workers share no position in the file."""
    if not isinstance(file, Path):
        return file.read_range(offset, size) if size else b""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _decompressor(path: Place) -> Callable[[Path], Any] | None:
    if not path.is_file():
        raise FastnoisyError(f"The tar {path} does not exist.")
    start = read_range(path, 0, 8)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def uncompressed(paths: list[Place]) -> tuple[list[Tar], Spool | None]:
    """Return the tars, and the spool that holds those that were compressed."""
    spool = None
    tars = []
    for path in paths:
        if (opener := _decompressor(path)) is None:
            tars.append(Tar(path, path))
            continue
        spool = spool or Spool()
        start = spool.size
        with local_copy(path) as local:
            spool.append(path, local.stat().st_size, _chunks(path, opener(local)))
        tars.append(Tar(path, spool.path, start, spool.size))
    return tars, spool


def _chunks(path: Place, stream: Any) -> Iterator[bytes]:
    """The checksum comes last, so nothing of a damaged stream can be trusted."""
    try:
        with stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise FastnoisyError(f"{path} is cut short or damaged ({error}). Download it again.") from None


@contextmanager
def open_archive(tar: Tar) -> Iterator[Archive]:
    """Yield the whole files, and the links to them. `damage` says why there may have been more."""
    with local_copy(tar.stored) as local, local.open("rb") as file:
        limit = local.stat().st_size if tar.end is None else tar.end
        file.seek(tar.start)
        members, end = _list_members(file, limit)
        # tarfile takes a cut between members, and a damaged header, for the end. A real end is a block of zeros.
        file.seek(end)
        is_whole = end < limit and file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
        cut = min(end, limit) - tar.start
        damage = f"the tar is cut short or damaged after byte {cut}, and all that followed is lost"
        yield Archive(members, None if is_whole else damage, file)


def _list_members(file: BinaryIO, limit: int) -> tuple[list[Member], int]:
    """Return the members that are no clutter, and where the last whole one ends."""
    members = []
    links = []
    end = file.tell()
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            while (info := tar.next()) and info.size >= 0 and info.offset_data + info.size <= limit:
                end = tar.offset
                tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps half a kilobyte for each
                name = info.name.removeprefix("./")
                if info.isreg() and not info.issparse():
                    members.append(Member(name, info.offset_data, info.size))
                elif info.islnk() or info.issym():
                    folder = posixpath.dirname(name) if info.issym() else ""
                    links.append((name, posixpath.normpath(posixpath.join(folder, info.linkname))))
    except tarfile.TarError:
        pass
    if links:
        files = {member.name: member for member in members}
        # A link that leads out of the tar is an empty file, and is quarantined as one.
        members += [files.get(target, Member("", 0, 0))._replace(name=name) for name, target in links]
    return [member for member in members if not any(map(is_clutter, member.name.split("/")))], end


def list_archive(path: Place) -> tuple[list[Member], str | None]:
    """List a tar whose members are to be read from `path` itself."""
    if _decompressor(path):
        raise FastnoisyError(f"{path} is compressed, so it cannot be read in place. Decompress it to a plain tar.")
    with open_archive(Tar(path, path)) as archive:
        return archive.members, archive.damage
