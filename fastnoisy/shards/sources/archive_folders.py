"""A zip or a tar as a read-only folder, so that every layout can be read inside one. No member becomes a file."""

import posixpath
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.images import MAX_FILE_BYTES, UnusableImageError
from fastnoisy.shards.sources.archives import Member, Tar, open_archive, read_range, uncompressed
from fastnoisy.shards.sources.names import is_clutter
from fastnoisy.shards.sources.spool import Spool, check_expansion, stamp_of
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place, Url

_IN_TAR = -1
"""In place of a zip's compression method."""
_ZIP_HEADER = struct.Struct("<26xHH")
"""A member's local header, which ends with the lengths of the name and the extra field that precede its bytes."""
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
"""Flags of a zip's member."""

Entry = tuple[str, tuple[int, int, int, int, int]]
"""A member's name, with its offset, size, packed size, compression method and CRC."""


class Contents:
    """An archive's members, by folder and name."""

    def __init__(self, path: Place, stored: Place, entries: Iterable[Entry], spool: Spool | None = None) -> None:
        self.path = path
        self.stored = stored
        self.stamp = stamp_of(path)
        self.faults: list[tuple[str, str]] = []
        self.folders: dict[str, dict[str, int | None]] = defaultdict(dict, {"": {}})
        """Each file's row of `_members`, and None for a folder."""
        self._spool = spool  # which lives as long as it is referred to
        self._members = np.fromiter(self._enter(entries), np.dtype((np.int64, 5)))

    def _enter(self, entries: Iterable[Entry]) -> Iterator[tuple[int, ...]]:
        count = 0
        for name, numbers in entries:
            path = posixpath.normpath(name).lstrip("/")
            if path.partition("/")[0] in (".", "..", ""):
                self.faults.append((name, "its path leads out of the archive"))
                continue
            if any(map(is_clutter, path.split("/"))):
                continue
            folder, _, file = path.rpartition("/")
            is_new = folder not in self.folders
            self.folders[folder][file] = count  # of two members with one name the later counts, as on unpacking
            while is_new:
                folder, _, inner = folder.rpartition("/")
                is_new = folder not in self.folders
                self.folders[folder][inner] = None
            count += 1
            yield numbers

    def find(self, path: str) -> int | None:
        folder, _, name = path.rpartition("/")
        return self.folders[folder].get(name) if folder in self.folders else None

    def size(self, row: int) -> int:
        return int(self._members[row, 1])

    def read(self, row: int) -> bytes:
        """A ZipFile cannot be shared by forked workers, and opening one in each would cost more than the images."""
        offset, size, packed, method, crc = self._members[row].tolist()
        if max(size, packed) > MAX_FILE_BYTES:
            raise UnusableImageError(f"the file is past the limit of {MAX_FILE_BYTES} bytes")
        if method == _IN_TAR:
            return read_range(self.stored, offset, size)
        with suppress(zlib.error, struct.error, OverflowError):
            skipped = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(read_range(self.stored, offset, _ZIP_HEADER.size)))
            content = read_range(self.stored, offset + skipped, packed)
            if method == zipfile.ZIP_DEFLATED:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, size + 1)  # the size may be a lie
            if len(content) == size and zlib.crc32(content) == crc:
                return content
        raise UnusableImageError("its bytes in the zip are damaged")


@dataclass(frozen=True)
class InArchive(Url):
    """A path in an archive. To the readers of layouts it is an object in a store, such as S3."""

    contents: Contents = field(compare=False, repr=False)
    inner: str = ""

    def _at(self, inner: str) -> "InArchive":
        inner = "" if inner == "." else inner
        return InArchive(f"{self.contents.path}/{inner}".removesuffix("/"), self.contents, inner)

    def __truediv__(self, name: str) -> "InArchive":
        return self._at(posixpath.normpath(posixpath.join(self.inner, name)))

    @property
    def parent(self) -> "InArchive":
        return self._at(posixpath.dirname(self.inner))

    def _kind(self) -> str | None:
        if self.inner in self.contents.folders:
            return "directory"
        return None if self.contents.find(self.inner) is None else "file"

    def read_file(self, key: str) -> bytes | None:
        """Return the bytes of a file below this folder, or None. It spares making a path for each image."""
        row = self.contents.find(posixpath.normpath(f"{self.inner}/{key}") if self.inner else key)
        return None if row is None else self.contents.read(row)

    def read_bytes(self) -> bytes:
        if (row := self.contents.find(self.inner)) is None:
            raise FileNotFoundError(self.text)
        try:
            return self.contents.read(row)
        except UnusableImageError as error:
            raise FastnoisyError(f"{self}: {error}. Unpack the archive, and name the folder.") from None

    def read_range(self, start: int, size: int) -> bytes:
        raise FastnoisyError(f"{self} is an archive in an archive. Unpack {self.contents.path}, and name the folder.")

    def download(self, target: Path, is_whole: Callable[[Path], bool] | None = None) -> None:
        target.write_bytes(self.read_bytes())

    def sizes(self, *, deep: bool) -> dict[str, int | None]:
        if not deep:
            rows = self.contents.folders.get(self.inner, {})
            return {name: None if row is None else self.contents.size(row) for name, row in rows.items()}
        sizes: dict[str, int | None] = {}
        pending = [""]
        while pending:
            prefix = pending.pop()
            for name, size in (self / prefix).sizes(deep=False).items():
                if size is None:
                    pending.append(f"{prefix}{name}/")
                else:
                    sizes[prefix + name] = size
        return sizes


def open_folder(path: Place) -> InArchive:
    """Return the top folder of a zip or a tar."""
    if read_range(path, 0, 2) == b"PK" and not path.name.casefold().endswith(".tar"):
        return InArchive(str(path), Contents(path, path, _zip_entries(path)))
    (tar,), spool = uncompressed([path])
    with open_archive(tar) as archive:
        return tar_folder(tar, archive.members, archive.damage, spool)


def tar_folder(tar: Tar, members: list[Member], damage: str | None, spool: Spool | None) -> InArchive:
    if damage and not members:
        raise FastnoisyError(f"{tar.path} is no zip or tar, or its start is damaged. Download it again.")
    entries = ((name, (offset, size, size, _IN_TAR, 0)) for name, offset, size in members)
    contents = Contents(tar.path, tar.stored, entries, spool)
    if damage:
        contents.faults.append((tar.path.name, damage))
    return InArchive(str(tar.path), contents)


def _zip_entries(path: Place) -> Iterator[Entry]:
    try:
        with local_copy(path) as local, zipfile.ZipFile(local) as archive:
            members = archive.infolist()
            check_expansion(path, local.stat().st_size, sum(info.file_size for info in members))
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise FastnoisyError(
            f"{path} is not a whole zip ({error}). Download it again. If it is one part of several, unpack them."
        ) from None
    members.reverse()
    while members:
        info = members.pop()  # which frees each as the smaller index grows
        if info.flag_bits & _ENCRYPTED:
            raise FastnoisyError(f"{path} has a password. Unpack it, and name the folder.")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FastnoisyError(
                f"{path} is compressed by another method than deflate. Unpack it, and name the folder."
            )
        name = info.filename.replace("\\", "/")
        if not name.isascii() and not info.flag_bits & _UTF8_NAME:
            with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
                name = name.encode("cp437").decode()
        if name and not name.endswith("/"):
            yield name, (max(info.header_offset, 0), info.file_size, info.compress_size, info.compress_type, info.CRC)
