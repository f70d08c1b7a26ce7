"""A run's figures: summed on the device, and written to metrics.jsonl and TensorBoard."""

import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import Settings
from fastnoisy.storage.urls import Url
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.run_folder import RunFolder


class LossMeter:
    """Adds up loss terms without waiting for the device, and in place, so that a graph can."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self.sums = torch.zeros(0)

    def add(self, terms: dict[str, torch.Tensor]) -> None:
        values = torch.stack([value.detach() for value in terms.values()])
        if list(terms) != self._names:
            self._names = list(terms)
            self.sums = torch.zeros_like(values)
        self.sums.add_(values)

    def take(self, world: World, batches: float) -> dict[str, float]:
        """Return the means over all ranks since the last call, which covers so many full batches."""
        means = world.sum(self.sums) / (world.size * batches)
        self.sums.zero_()
        return dict(zip(self._names, means.tolist(), strict=True))


class MetricsLog:
    """Rank 0's writer. It first drops whatever was logged after the position that the run goes on from.

    An object cannot be appended to, so a run at a URL logs to a scratch folder, which is uploaded with each checkpoint.
    """

    def __init__(self, folder: RunFolder, start: Position, settings: Settings) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory(prefix="fastnoisy-")
        self._local = folder.path if isinstance(folder.path, Path) else Path(self._scratch.name)
        if isinstance(folder.metrics, Url) and folder.metrics.is_file():
            folder.metrics.download(self._local / folder.metrics.name)
        self._file = (self._local / folder.metrics.name).open("ab")
        self._file.truncate(min(start.metrics_bytes, self._file.tell()))
        self._board = SummaryWriter(
            str(self._local / "tensorboard"), purge_step=start.step + bool(start.epoch or start.step)
        )
        self._wandb = _start_wandb(folder, self._local, settings) if settings.wandb else None

    def write(self, line: dict[str, Any]) -> int:
        """Add a line, and return the file's length."""
        self._file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
        self._file.flush()
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        for name in numbers.keys() - {"step"}:
            self._board.add_scalar(name, numbers[name], line["step"])
        if self._wandb is not None:
            self._wandb.log(numbers)
        return os.fstat(self._file.fileno()).st_size

    def persist(self) -> None:
        """Make the lines so far outlast this machine."""
        os.fsync(self._file.fileno())
        if isinstance(self._folder.path, Url):
            self._board.flush()
            for path in (self._local / self._folder.metrics.name, *self._local.glob("tensorboard/*")):
                (self._folder.path / str(path.relative_to(self._local))).write_bytes(path.read_bytes())

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._wandb is not None:
            self._wandb.finish()
        self._scratch.cleanup()


def _start_wandb(folder: RunFolder, local: Path, settings: Settings) -> Any:
    """Continue the run with the folder's id. Plots go by our step, because wandb's own may never go back."""
    import wandb

    try:
        run = wandb.init(
            project=settings.wandb,
            id=folder.read_record()["id"],
            name=folder.path.name,
            resume="allow",
            dir=local,
            config=asdict(settings),
        )
    except wandb.Error as error:
        raise FastnoisyError(f"Weights & Biases cannot start: {error} Or set WANDB_MODE=offline.") from error
    run.define_metric("*", step_metric="step")
    return run
