"""A run's figures: summed on the device, and written to metrics.jsonl and TensorBoard."""

import json
import os
from typing import Any

import torch

from fastnoisy.cluster import Cluster
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.run_folder import RunFolder


class LossMeter:
    """Adds up loss terms without waiting for the device."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: torch.Tensor | None = None

    def add(self, terms: dict[str, torch.Tensor]) -> None:
        values = torch.stack([value.detach() for value in terms.values()])
        self._names, self._sums = list(terms), values if self._sums is None else self._sums + values

    def take(self, cluster: Cluster, batches: float) -> dict[str, float]:
        """Return the means over all ranks since the last call, which covers so many full batches."""
        assert self._sums is not None
        means, self._sums = cluster.sum(self._sums) / (cluster.size * batches), None
        return dict(zip(self._names, means.tolist(), strict=True))


class MetricsLog:
    """Rank 0's writer. It first drops whatever was logged after the position that the run goes on from."""

    def __init__(self, folder: RunFolder, start: Position) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._file = folder.metrics.open("ab")
        self._file.truncate(min(start.metrics_bytes, self._file.tell()))
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=start.step + 1)

    def write(self, line: dict[str, Any]) -> int:
        """Add a line, and return the file's length."""
        self._file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
        self._file.flush()
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["step"])
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        self._board.close()
