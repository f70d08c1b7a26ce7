"""A command deletes or replaces only the files that its own record lists. The record is a hidden file beside them."""

import json
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import (
    atomic,
    entries,
    label_of,
    local_copy,
    publish,
    scratch_label,
    scratch_name,
    sha256,
    sync,
    write_json,
)
from fastnoisy.storage.urls import Place, Url, concurrently

_FORMAT = "fastnoisy-files"
_MOST_LOOKUPS = 16
"""Up to this many names are looked up one by one, because the folder may be huge. For more, it is listed."""
_DATA_SUFFIXES = (".json", ".jsonl", ".parquet", ".tar", ".safetensors")
"""Data sets and runs keep files of these kinds. A table or a page under such a name would be taken for one."""

Record = dict[str, list[str] | None]
"""The checksums that each file may have, or None where it is claimed whatever it holds."""


@dataclass(frozen=True)
class Output:
    """What one command owns in one folder. Where jobs may meet there, the caller holds the folder's lock.

    An output that is written at once uses `replacing`. One that grows over hours uses `claim`, `adding` and `remove`.
    """

    folder: Place
    command: str
    recognise: Callable[[Place], Iterable[str]] = lambda folder: ()
    """For a folder with no record, such as one from an older release: finds this command's files by their contents."""
    is_editable: Callable[[Place], bool] = lambda path: False
    """Whether a changed or unrecorded file is one of ours that the user edited. It is then backed up, and replaced."""
    name: str = ""
    """Tells apart the outputs of one command that share a folder."""

    @property
    def record(self) -> Place:
        return self.folder / f".fastnoisy-{self._label}.json"

    @property
    def _label(self) -> str:
        return f"{self.command}-{self.name}" if self.name else self.command

    def owned(self) -> set[str]:
        """Return the recorded names, whether or not their files exist."""
        return set(self._read())

    def check(self, names: Collection[str]) -> None:
        """Fail unless `replacing(names)` would be allowed. Call it before long work."""
        self._inspect(self._read(), names)

    @contextmanager
    def replacing(self, names: Sequence[str]) -> Iterator[Path]:
        """Yield an empty local folder to write `names` in. They then replace every file that the record lists.

        Old and new files are never there together. Put the file that readers open first, such as a manifest, last in
        `names`. It is deleted first and written last, so a half-replaced output does not load.
        """
        self.check(names)
        self.sweep()
        with self._stage() as stage:
            yield stage
            new: Record = {name: [sha256(stage / name)] for name in names}
            old, edited = self._inspect(self._read(), names)  # again, since the work may have taken hours
            for name in edited:
                self._keep_copy(name, old[name])
            for name in names:
                sync(stage / name)  # a full disk must show itself while the old files are whole
            # During the swap the record accepts the old checksum and the new, so a killed swap can be repeated.
            either: Record = {name: [digest] for name, digest in old.items()}
            self._write(either | {name: [*(either.get(name) or ()), *(new[name] or ())] for name in names})
            if len(old.keys() | names) > 1:
                for name in sorted(old, key=lambda name: name != names[-1]):
                    (self.folder / name).unlink()
                sync(self.folder)
            for name in names:
                publish(stage / name, self.folder / name)
            self._write(new)

    def check_claim(self, names: Collection[str]) -> Record:
        """Fail unless `claim(names)` would be allowed. Return the record."""
        record = self._read()
        if taken := self._present(set(names) - record.keys()):
            raise self._refusal(taken[0], record)
        return record

    def claim(self, names: Collection[str]) -> None:
        """Record names before their files or folders are written, by any rank. Fail if a name is taken already."""
        record = self.check_claim(names)
        self._write(dict(sorted((record | dict.fromkeys(names)).items())))

    @contextmanager
    def adding(self, name: str) -> Iterator[Path]:
        """Claim one file and write it atomically, in a folder that also catches a library's own temporary files."""
        self.claim([name])
        with self._stage() as stage:
            yield stage / name
            publish(stage / name, self.folder / name)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the files that are claimed, and give up their names."""
        record = self._read()
        doomed = {name for name in names if name in record and record[name] is None}
        concurrently(lambda name: (self.folder / name).unlink(missing_ok=True), doomed)
        self._write({name: digests for name, digests in record.items() if name not in doomed})

    def sweep(self) -> None:
        """Delete the temporary files that killed jobs left. No write of this output may be under way."""
        if isinstance(self.folder, Url):
            return  # an upload leaves a whole object or none
        labels = {label_of(name) for name in (self.record.name, *self._read())}
        for name in entries(self.folder):
            if scratch_label(name) in labels and not (path := self.folder / name).is_symlink():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    @contextmanager
    def _stage(self) -> Iterator[Path]:
        if isinstance(self.folder, Url):
            stage = Path(tempfile.mkdtemp(prefix="fastnoisy-"))
        else:
            stage = self.folder / scratch_name(self.record.name, ".part")
            stage.mkdir(parents=True)
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def _read(self) -> Record:
        if self.folder.is_file():
            raise FastnoisyError(f"{self.folder} is a file, which `{self.command}` would overwrite. Name a folder.")
        if not self._present([self.record.name]):
            return dict.fromkeys(self.recognise(self.folder))
        content = peek_json(self.record)
        if content.get("format") != _FORMAT or any("/" in name for name in content["files"]):
            raise self._refusal(self.record.name, {})
        return content["files"]

    def _write(self, record: Record) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.record, {"format": _FORMAT, "files": record})

    def _present(self, names: Collection[str]) -> list[str]:
        if len(names) > _MOST_LOOKUPS:
            return sorted(entries(self.folder).keys() & names)
        return sorted(name for name in names if _exists(self.folder / name))

    def _inspect(self, record: Record, names: Collection[str]) -> tuple[dict[str, str], list[str]]:
        """Return the checksums of the files that would be replaced, and the names of those that the user edited."""
        found = {}
        edited = []
        for name in self._present(record.keys() | names):
            path = self.folder / name
            if not (_is_plain_file(path) and (name in record or self.is_editable(path))):
                raise self._refusal(name, record)
            with local_copy(path) as local:
                found[name] = sha256(local)
            digests = record.get(name, [])
            if digests is not None and found[name] not in digests:
                if not self.is_editable(path):
                    raise self._refusal(name, record)
                edited.append(name)
        return found, edited

    def _refusal(self, name: str, record: Record) -> FastnoisyError:
        fault = "has changed since it was written" if name in record else "was not written"
        return FastnoisyError(
            f"{self.folder / name} {fault} by `fastnoisy {self.command}`, which would overwrite it. "
            "Move it away, or choose another place."
        )

    def _keep_copy(self, name: str, digest: str) -> None:
        kept = free_name(self.folder, f"{PurePath(name).stem}-edited-{digest[:8]}", PurePath(name).suffix)
        with local_copy(self.folder / name) as local, atomic(self.folder / kept) as temporary:
            shutil.copyfile(local, temporary)
        say(f"{name} may hold your edits. It is kept as {self.folder / kept}.")


def single_file(path: Place, command: str, is_ours: Callable[[Place], bool], *, may_hold_edits: bool = False) -> Output:
    """Return the output that is one table or page, having checked that it may be written.

    `is_ours` looks for the command's mark in a file. With `may_hold_edits`, a marked file that differs from the record
    is backed up before it is replaced.
    """

    def recognise(_: Place) -> list[str]:
        return [path.name] if not may_hold_edits and is_ours(path) else []

    output = Output(path.parent, command, recognise, lambda file: may_hold_edits and is_ours(file), path.name)
    output.check([path.name])
    if path.name.casefold().endswith(_DATA_SUFFIXES):
        raise FastnoisyError(f"`{command}` does not write {PurePath(path.name).suffix} files. Choose another name.")
    return output


def free_name(folder: Place, stem: str, suffix: str) -> str:
    """Return a name that nothing in the folder has."""
    name = stem + suffix
    number = 1
    while _exists(folder / name):
        number += 1
        name = f"{stem}-{number}{suffix}"
    return name


def peek(path: Place, size: int = 4096) -> bytes:
    """Return the start of a file in which to look for a mark, and nothing for a link, a folder or a missing file."""
    if not _is_plain_file(path):
        return b""
    if isinstance(path, Url):
        return path.read_start(size)
    with path.open("rb") as file:
        return file.read(size)


def peek_json(path: Place) -> dict:
    """Return the JSON object in a file that may be anyone's, and an empty one if it holds none."""
    try:
        return json.loads(path.read_bytes()) if peek(path, 1) == b"{" else {}
    except (ValueError, RecursionError):
        return {}


def _exists(path: Place) -> bool:
    if isinstance(path, Url):
        return path.exists()
    return path.is_symlink() or path.exists()


def _is_plain_file(path: Place) -> bool:
    """No command writes a link, so a link is the user's, wherever it leads."""
    return path.is_file() and not (isinstance(path, Path) and path.is_symlink())
