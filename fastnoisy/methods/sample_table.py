"""A row of numbers for each sample, one for each class, kept equal on all ranks."""

import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch

BUDGET = 1_200_000_000
"""Bytes. A table that would be larger keeps only the entries of each row that are furthest from 0."""
_FEWEST_KEPT = 8


def kept_width(samples: int, classes: int) -> int:
    """Return how many entries each row keeps. A kept entry takes 8 bytes with its column, and a dense one takes 4."""
    kept = max(BUDGET // (8 * samples), _FEWEST_KEPT)
    return classes if classes <= 2 * kept else kept


def compress(rows: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
    """Return the values that dense rows keep, and their columns unless they keep all."""
    rows = rows.detach()
    if width == rows.shape[1]:
        return (rows,)
    columns = rows.abs().topk(width).indices
    return rows.gather(1, columns), columns.int()


def expand(values: torch.Tensor, columns: torch.Tensor, classes: int) -> torch.Tensor:
    return values.new_zeros(len(values), classes).scatter_add_(1, columns.long(), values)


class SampleTable(nn.Module):
    """It starts at 0. Assign it to an attribute of `Method.state`, and it is checkpointed."""

    values: torch.Tensor
    columns: torch.Tensor | None

    def __init__(self, samples: int, classes: int, world: World) -> None:
        super().__init__()
        self.classes = classes
        self.world = world
        width = kept_width(samples, classes)
        is_dense = width == classes
        shape = samples + 1, width  # the last row takes the writes of filler rows
        self.register_buffer("values", torch.zeros(shape, device=world.device))
        self.register_buffer("columns", None if is_dense else torch.zeros_like(self.values, dtype=torch.int32))

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        if self.columns is None:
            return self.values[ids]
        return expand(self.values[ids], self.columns[ids], self.classes)

    def candidates(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the columns that the rows keep, and their values."""
        if self.columns is None:
            return torch.arange(self.classes, device=ids.device).expand(len(ids), -1), self.values[ids]
        return self.columns[ids].long(), self.values[ids]

    def write(self, batch: Batch, rows: torch.Tensor) -> None:
        """Store the rows of every rank's batch. No sample may be in it twice, other than as filler."""
        ids = torch.where(batch.weights > 0, batch.ids, len(self.values) - 1)
        self._store(self.world.gather(ids), *map(self.world.gather, compress(rows, self.values.shape[1])))
        self.values[-1].zero_()

    def write_everywhere(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Store rows that every rank already has."""
        self._store(ids, *compress(rows, self.values.shape[1]))

    def _store(self, ids: torch.Tensor, values: torch.Tensor, columns: torch.Tensor | None = None) -> None:
        self.values[ids] = values
        if self.columns is not None and columns is not None:
            self.columns[ids] = columns
