"""Weights and checkpoints as safetensors files, whose form depends on no engine and no number of ranks."""

import json
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastnoisy.errors import FastnoisyError
from fastnoisy.files import atomic
from fastnoisy.training.run_folder import RunFolder

State = Mapping[str, torch.Tensor]


@dataclass
class Position:
    """How far a run has come. Each file carries it."""

    epoch: int = 0
    step: int = 0
    backbone_images: int = 0
    image_size: int = 0
    seconds: float = 0.0
    val_accuracy: float = 0.0
    best_epoch: int = 0
    best_val_accuracy: float = 0.0
    metrics_bytes: int = 0
    """The length of metrics.jsonl. What follows it describes steps that no checkpoint holds."""


def prefixed(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {prefix + name: tensor for name, tensor in state.items()}


def section(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def copied(state: State) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()}


def read(path: Path) -> tuple[dict[str, torch.Tensor], Position]:
    try:
        with safe_open(path, "pt") as file:
            position = Position(**json.loads(file.metadata()["position"]))
            return {name: file.get_tensor(name) for name in file.keys()}, position  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FastnoisyError(f"{path} is damaged, or not fastnoisy's ({error}). Restore it from a copy.") from error


def _write(path: Path, state: State, position: Position) -> None:
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors makes its files private, whatever the umask
        try:
            save_file(dict(state), temporary, {"format": "pt", "position": json.dumps(asdict(position))})
        except SafetensorError as error:
            raise FastnoisyError(
                f"{path} cannot be written ({error}). The last one is intact; free some space."
            ) from error
        temporary.chmod(mode)


def publish_weights(folder: RunFolder, state: State, position: Position) -> None:
    """Write a checkpoint's weights as the last ones, and as the best ones if they are."""
    _write(folder.last, section("weights/", state), position)
    if position.best_epoch == position.epoch:
        with atomic(folder.best) as temporary:
            try:
                os.link(folder.last, temporary)
            except OSError:  # the file system has no hard links
                shutil.copyfile(folder.last, temporary)


class CheckpointWriter:
    """Writes in the background. The checkpoint comes first, so a resumed run can always publish its weights again."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future | None = None

    def save(self, state: State, position: Position) -> None:
        self.wait()
        self._pending = self._thread.submit(self._save, copied(state), Position(**asdict(position)))

    def _save(self, state: State, position: Position) -> None:
        _write(self._folder.checkpoint, state, position)
        publish_weights(self._folder, state, position)

    def wait(self) -> None:
        """Return once all is on disk, or raise the writer's error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
