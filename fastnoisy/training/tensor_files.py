"""Reading and writing safetensors files, with errors that name the file and the remedy."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place

State = Mapping[str, torch.Tensor]


class DamagedError(FastnoisyError):
    """A file's bytes are not those that were written."""

    @classmethod
    def of(cls, path: Place, fault: object) -> "DamagedError":
        return cls(f"{path} is damaged, or not fastnoisy's ({fault}). Restore it from a copy.")


def read_tensors(path: Place) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a file's tensors, which map it, and its metadata."""
    with local_copy(path) as local:
        try:
            with safe_open(local, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise DamagedError.of(path, error) from error


def write_tensors(staged: Path, state: State, notes: dict[str, str]) -> None:
    """Write into an output's staging folder, which also catches safetensors' own temporary file."""
    staged.touch()
    mode = staged.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        save_file(dict(state), staged, {"format": "pt", **notes})
    except SafetensorError as error:
        raise FastnoisyError(
            f"{staged} cannot be written ({error}). The earlier files are intact; free some space."
        ) from error
    staged.chmod(mode)
