"""The parts of a run's state that seldom change, such as `auto`'s targets. Each is written once, in a file of its own.

A checkpoint names the files that it needs, and a file's name holds the checksum of its tensors.
"""

import json
import re
from collections.abc import Mapping

import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.models.weights import checksum
from fastnoisy.storage.ownership import peek
from fastnoisy.storage.urls import Place
from fastnoisy.training.run_folder import ATTACHMENT, ATTACHMENT_MARK, RunFolder
from fastnoisy.training.tensor_files import DamagedError, State, read_tensors, write_tensors

NOTE = "attachments"
"""In a checkpoint's metadata: JSON from each attachment's prefix in the state to its file's name."""
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header."""
_LONGEST_HEADER = 100_000_000
"""The format's own limit."""


def named_by(checkpoint: Place) -> dict[str, str]:
    """Return the attachments that a checkpoint needs, from its header alone."""
    try:
        length = int.from_bytes(peek(checkpoint, _LENGTH_BYTES), "little")
        header = json.loads(peek(checkpoint, _LENGTH_BYTES + min(length, _LONGEST_HEADER))[_LENGTH_BYTES:])
        names = json.loads(header["__metadata__"].get(NOTE, "{}"))
        if not all(map(ATTACHMENT.fullmatch, names.values())):
            raise ValueError("it names a file that is no part of a run")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedError.of(checkpoint, error) from error
    return names


def read(path: Place) -> dict[str, torch.Tensor]:
    """Return tensors that map the file."""
    if not path.is_file():
        raise DamagedError(f"{path} is missing, and a checkpoint beside it needs it. Restore it from a copy.")
    state, _ = read_tensors(path)
    if not path.name.endswith(f"-{checksum(state)}.safetensors"):
        raise DamagedError.of(path, "it does not match its checksum")
    return state


def remove_unneeded(folder: RunFolder) -> None:
    """Delete the attachments that no checkpoint names. While one checkpoint cannot tell, all stay."""
    if not (present := folder.attachments()):
        return
    try:
        needed = {name for path in folder.checkpoints() for name in named_by(path).values()}
    except FastnoisyError:
        return
    if unneeded := present - needed:
        folder.output.remove(unneeded)


class AttachmentWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._saved: dict[str, tuple[State, str]] = {}
        """By prefix: the tensors that a whole file is known to hold, and its name."""

    def note_saved(self, prefix: str, state: State, name: str) -> None:
        self._saved[prefix] = state, name

    def write(self, attachments: Mapping[str, State]) -> dict[str, str]:
        """Write those that are new, and return all their files' names. An attachment is never changed in place."""
        present = self._folder.attachments() if attachments else set()
        names = {}
        for prefix, state in attachments.items():
            saved, name = self._saved.get(prefix, (None, ""))
            if saved is not state or name not in present:
                label = "-".join(re.findall("[a-z0-9]+", prefix.removeprefix("method/").lower()))
                name = f"state-{label}-{checksum(state)}.safetensors"
                with self._folder.output.adding(name) as staged:
                    write_tensors(staged, state, {ATTACHMENT_MARK: prefix})
                self.note_saved(prefix, state, name)
            names[prefix] = name
        return names
