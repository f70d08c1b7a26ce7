"""Listing the members of tars, so that they can be read in place. Nothing is ever unpacked."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.listing import is_clutter
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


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


@contextmanager
def open_archive(path: Place) -> Iterator[Archive]:
    """Yield the whole, regular members. `damage` says why there may have been more."""
    if not path.is_file():
        raise FastnoisyError(f"The tar {path} does not exist.")
    with local_copy(path) as local, local.open("rb") as file:
        if file.read(6).startswith(_COMPRESSED):
            raise FastnoisyError(f"{path} is compressed, so it cannot be read in place. Decompress it to a plain tar.")
        members = []
        end = 0
        size = local.stat().st_size
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                places: dict[str, tuple[int, int]] = {}
                while (info := tar.next()) and info.offset_data + info.size <= size:
                    end = tar.offset
                    if info.isreg():
                        places[info.name] = info.offset_data, info.size
                    place = places.get(info.linkname if info.islnk() else info.name)
                    if place and not any(map(is_clutter, info.name.split("/"))):
                        members.append(Member(info.name.removeprefix("./"), *place))
        except tarfile.TarError:
            pass
        # tarfile takes a cut between members, and a damaged header, for the end. A real end is a block of zeros.
        file.seek(end)
        is_whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
        damage = f"the tar is cut short or damaged after byte {min(end, size)}, and all that followed is lost"
        yield Archive(members, None if is_whole else damage, file)


def list_archive(path: Place) -> tuple[list[Member], str | None]:
    with open_archive(path) as archive:
        return archive.members, archive.damage
