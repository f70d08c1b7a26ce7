"""Atomic writes, listings and checksums, on a file system or in object storage."""

import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.locks import LEASE
from fastnoisy.storage.urls import Place, Url

_SCRATCH = re.compile(r"\.(?P<label>.*)\.(?P<token>[0-9a-f]{8})(?P<seal>[0-9a-f]{16})\.[a-z]+", re.DOTALL)
_LONGEST_LABEL = 40
"""Characters. At four bytes each, a temporary name still fits the usual limit of 255."""


def _seal(label: str, token: str) -> str:
    """Return the checksum in a temporary name. At 64 bits, no user's file matches it by chance."""
    return hashlib.sha256(os.fsencode(f"fastnoisy/{label}/{token}")).hexdigest()[:16]


def scratch_name(target: str, suffix: str = ".tmp") -> str:
    """Return a unique hidden name for a temporary version of `target`.

    The name contains a checksum of itself. That proves that a leftover file is ours, and so may be deleted.
    """
    label = label_of(target)
    token = secrets.token_hex(4)
    return f".{label}.{token}{_seal(label, token)}{suffix}"


def label_of(target: str) -> str:
    """Return the target's name as it appears in a temporary name: whole, or cut short and followed by a hash."""
    if len(target) <= _LONGEST_LABEL:
        return target
    return f"{target[:_LONGEST_LABEL]}~{_seal(target, '')}"


def scratch_label(name: str) -> str | None:
    """Return the label in a name from `scratch_name`, and None for any other name."""
    match = _SCRATCH.fullmatch(name)
    return match["label"] if match and match["seal"] == _seal(match["label"], match["token"]) else None


def sync(path: Place) -> None:
    """Return once a file's bytes, or a folder's names, are on disk."""
    if isinstance(path, Url):
        return
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)


def publish(finished: Path, path: Place) -> None:
    """Move a finished file to `path` atomically. Two local paths must be on the same file system."""
    if isinstance(path, Url):
        path.upload(finished)
    else:
        sync(finished)
        finished.replace(path)


@contextmanager
def _scratch(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fastnoisy-") as folder:
        yield Path(folder) / name


@contextmanager
def atomic(path: Place) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has ended and the bytes are on disk."""
    if isinstance(path, Url):
        with _scratch(path.name) as temporary:
            yield temporary
            publish(temporary, path)
        return
    temporary = path.with_name(scratch_name(path.name))
    try:
        yield temporary
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def local_copy(path: Place) -> Iterator[Path]:
    """Yield the file itself, or a temporary download of the object."""
    if isinstance(path, Path):
        yield path
        return
    with _scratch(path.name) as temporary:
        path.download(temporary)
        yield temporary


def entries(folder: Place) -> dict[str, int | None]:
    """Return the size of each file in a folder by name, with None for anything else. A missing folder is empty."""
    if isinstance(folder, Url):
        sizes = folder.sizes(deep=False)
        sizes.pop(LEASE, None)  # it is there only while a job runs, and is no part of the folder's contents
        return sizes
    if not folder.is_dir():
        return {}
    found: dict[str, int | None] = {}
    with os.scandir(folder) as listing:
        for entry in listing:
            try:
                found[entry.name] = entry.stat().st_size if entry.is_file() else None
            except FileNotFoundError:  # another rank's temporary file
                continue
    return found


def write_text(path: Place, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Place, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Place) -> Any:
    content = path.read_bytes()
    try:
        return json.loads(content)
    except ValueError as error:
        raise FastnoisyError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def write_json_lines(path: Place, values: Iterable[Any]) -> None:
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(value) + "\n" for value in values)


def read_json_lines(path: Place) -> Iterator[Any]:
    """Yield the value on each line, except on a last line that a kill cut short. A missing file yields nothing."""
    if path.is_file():
        with local_copy(path) as local, local.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_entry(name: str, path: Path) -> dict[str, Any]:
    """Return what a manifest records of a file."""
    return {"name": name, "bytes": path.stat().st_size, "sha256": sha256(path)}
