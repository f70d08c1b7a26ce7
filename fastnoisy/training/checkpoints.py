"""Weights and checkpoints as checksummed safetensors files, whose form depends on no engine and no number of ranks."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.models.weights import checksum
from fastnoisy.storage.files import atomic
from fastnoisy.storage.urls import Place
from fastnoisy.training import attachments
from fastnoisy.training.run_folder import RunFolder
from fastnoisy.training.tensor_files import DamagedError, State, read_tensors, write_tensors

_KEYS_SHOWN = 5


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
    """Return what the file itself holds, without its attachments."""
    state, notes = read_tensors(path)
    try:
        if "xxh3" in notes and notes["xxh3"] != _checksum(state, notes):  # format version 1 has none
            raise ValueError("it does not match its checksum")
        return state, Position(**json.loads(notes["position"]))
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError.of(path, error) from error


def read_whole(path: Place) -> tuple[dict[str, torch.Tensor], Position]:
    """Return a checkpoint's state with that of its attachments, all checked."""
    state, position = read(path)
    for prefix, name in attachments.named_by(path).items():
        state |= prefixed(prefix, attachments.read(path.parent / name))
    return state, position


def _checksum(state: State, notes: dict[str, str]) -> str:
    return checksum(state, notes["position"] + notes.get(attachments.NOTE, ""))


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


def newest_whole(folder: RunFolder, *, read_only: bool = False) -> str | None:
    """Return the name of the checkpoint to resume from. Damaged ones after it are removed, unless `read_only`."""
    damaged: dict[Place, DamagedError] = {}
    for path in reversed(folder.checkpoints()):
        try:
            read_whole(path)
        except DamagedError as error:
            damaged[path] = error
            continue
        for other, fault in damaged.items():
            say(f"{other} is damaged. Falling back to {path.name}. {fault}")
        if not read_only:
            folder.output.remove(other.name for other in damaged)
        return path.name
    if damaged:
        raise next(iter(damaged.values()))
    return None


def write(
    folder: RunFolder, path: Place, state: State, position: Position, attached: dict[str, str] | None = None
) -> None:
    notes = {"position": json.dumps(asdict(position))}
    if attached:
        notes[attachments.NOTE] = json.dumps(attached)
    with folder.output.adding(path.name) as staged:
        write_tensors(staged, state, notes | {"xxh3": _checksum(state, notes)})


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
    """Writes in the background, in an order that a kill may cut anywhere.

    Attachments come before the checkpoint that names them, and go after the last one that does. The checkpoint comes
    before the published weights, so a resumed run can always publish them again.
    """

    def __init__(self, folder: RunFolder, keep: int, before_writing: Callable[[], None]) -> None:
        self._folder = folder
        self._keep = keep
        self._before_writing = before_writing
        self.attachments = attachments.AttachmentWriter(folder)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future | None = None

    def save(self, state: State, position: Position, lasting: Mapping[str, State]) -> None:
        """`lasting` has the attachments by prefix. They are not copied, so they must never change in place."""
        self.wait()
        self._pending = self._thread.submit(self._save, copied(state), replace(position), dict(lasting))

    def _save(self, state: State, position: Position, lasting: Mapping[str, State]) -> None:
        self._folder.image_list.wait()
        self._before_writing()
        attached = self.attachments.write(lasting)
        write(self._folder, self._folder.checkpoint(position.step), state, position, attached)
        self._folder.output.remove(old.name for old in self._folder.checkpoints()[: -self._keep])
        attachments.remove_unneeded(self._folder)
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
