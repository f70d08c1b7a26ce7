"""Writing a ustar file whose members have short ASCII names."""

import tarfile
from functools import cache
from typing import BinaryIO

HEADER_BYTES = tarfile.BLOCKSIZE


@cache
def _blank_header() -> tuple[bytes, int]:
    """Return tarfile's header of an empty member with no name, and its checksum less the digits of the size."""
    header = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
    return header, int(header[148:154], 8) - sum(header[124:135])


def add_member(file: BinaryIO, name: bytes, content: bytes) -> int:
    """Append a member, and return the bytes it takes. tarfile would take longer than a small image's decoding."""
    (blank, checksum) = _blank_header()
    size = b"%011o" % len(content)
    checksum += sum(name) + sum(size)
    padding = bytes(-len(content) % tarfile.BLOCKSIZE)
    header = name, blank[len(name) : 124], size, blank[135:148], b"%06o" % checksum, blank[154:]
    return file.write(b"".join((*header, content, padding)))


def end_tar(file: BinaryIO) -> None:
    file.write(bytes(2 * tarfile.BLOCKSIZE))
    file.write(bytes(-file.tell() % tarfile.RECORDSIZE))
