"""Weights and checkpoints as checksummed safetensors files, whose form depends on no engine and no number of ranks."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.models.weights import checksum
from fastnoisy.storage.files import atomic, local_copy
from fastnoisy.storage.urls import Place
from fastnoisy.training.run_folder import RunFolder

State = Mapping[str, torch.Tensor]
_KEYS_SHOWN = 5


class DamagedError(FastnoisyError):
    """A file's bytes are not those that were written."""


@dataclass
class Position:
    """How far a run has come. Each file carries it."""

    epoch: int = 0
    """Finished epochs."""
    step: int = 0
    step_in_epoch: int = 0
    backbone_images: int = 0
    image_size: int = 0
    seconds: float = 0.0
    stall_seconds: float = 0.0
    """Of those, the seconds for which checkpoints held training up."""
    val_accuracy: float = 0.0
    best_epoch: int = 0
    best_val_accuracy: float = 0.0
    temperature: float = 1.0
    """What calibrates the logits on val, as of the last validation."""
    metrics_bytes: int = 0
    """The length of metrics.jsonl. What follows it describes steps that no checkpoint holds."""

    def end_epoch(self, val_accuracy: float) -> None:
        self.epoch += 1
        self.step_in_epoch = 0
        self.val_accuracy = val_accuracy
        if val_accuracy >= self.best_val_accuracy:
            self.best_epoch = self.epoch
            self.best_val_accuracy = val_accuracy


def prefixed(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {prefix + name: tensor for name, tensor in state.items()}


def section(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def copied(state: State) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()}


def read(path: Place) -> tuple[dict[str, torch.Tensor], Position]:
    with local_copy(path) as local:
        try:
            with safe_open(local, "pt") as file:
                state, notes = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
            if "xxh3" in notes and notes["xxh3"] != checksum(state, notes["position"]):  # format version 1 has none
                raise ValueError("it does not match its checksum")
            return state, Position(**json.loads(notes["position"]))
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"{path} is damaged, or not fastnoisy's ({error}). Restore it from a copy.") from error


def check_fit(path: Place, saved: State, network: State) -> None:
    """Fail unless the saved weights have the names and the shapes of the network's."""
    shared = sorted(saved.keys() & network.keys())
    faults = {
        "missing": sorted(network.keys() - saved.keys()),
        "unexpected": sorted(saved.keys() - network.keys()),
        "of another shape": [
            f"{name} ({list(saved[name].shape)}, not {list(network[name].shape)})"
            for name in shared
            if saved[name].shape != network[name].shape
        ],
    }
    if found := [f"{len(names)} {fault}: {', '.join(names[:_KEYS_SHOWN])}" for fault, names in faults.items() if names]:
        raise FastnoisyError(
            f"The tensors in {path} do not fit the run's network. {'; '.join(found)}. "
            "Restore the file, or the versions of timm and of the method that the run trained with."
        )


def newest_whole(folder: RunFolder) -> str | None:
    """Return the name of the checkpoint to resume from. Damaged ones after it are removed, if there is one."""
    damaged: dict[Place, DamagedError] = {}
    for path in reversed(folder.checkpoints()):
        try:
            read(path)
        except DamagedError as error:
            damaged[path] = error
            continue
        for other in damaged:
            say(f"{other} is damaged. Falling back to {path.name}.")
        folder.output.remove(other.name for other in damaged)
        return path.name
    if damaged:
        raise next(iter(damaged.values()))
    return None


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


def write(folder: RunFolder, path: Place, state: State, position: Position) -> None:
    text = json.dumps(asdict(position))
    with folder.output.adding(path.name) as staged:
        write_tensors(staged, state, {"position": text, "xxh3": checksum(state, text)})


def publish_weights(folder: RunFolder, state: State, position: Position) -> None:
    """Write a checkpoint's weights as the last ones, and as the best ones if they are."""
    weights = section("weights/", state) | section("average/", state)
    write(folder, folder.last, weights, position)
    if position.step_in_epoch or position.best_epoch != position.epoch:
        return
    if not isinstance(folder.last, Path):
        write(folder, folder.best, weights, position)
        return
    with atomic(folder.best) as temporary:
        try:
            os.link(folder.last, temporary)
        except OSError:  # the file system has no hard links
            shutil.copyfile(folder.last, temporary)


class CheckpointWriter:
    """Writes in the background. The checkpoint comes first, so a resumed run can always publish its weights again."""

    def __init__(self, folder: RunFolder, keep: int, before_writing: Callable[[], None]) -> None:
        self._folder = folder
        self._keep = keep
        self._before_writing = before_writing
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future | None = None

    def save(self, state: State, position: Position) -> None:
        self.wait()
        self._pending = self._thread.submit(self._save, copied(state), replace(position))

    def _save(self, state: State, position: Position) -> None:
        self._before_writing()
        write(self._folder, self._folder.checkpoint(position.step), state, position)
        self._folder.output.remove(old.name for old in self._folder.checkpoints()[: -self._keep])
        publish_weights(self._folder, state, position)

    def check(self) -> None:
        """Raise the writer's error, if it has met one."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Return once all is on disk, or raise the writer's error."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()
