"""A row of numbers for each sample, one for each class, kept equal on all ranks."""

import torch
from torch import nn

from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import Batch

BUDGET = 1_200_000_000
"""Bytes. A table that would be larger keeps only the entries of each row that are furthest from 0."""
_FEWEST_KEPT = 8


class SampleTable(nn.Module):
    """It starts at 0. Assign it to an attribute of `Method.state`, and it is checkpointed."""

    values: torch.Tensor
    columns: torch.Tensor | None

    def __init__(self, samples: int, classes: int, world: World) -> None:
        super().__init__()
        self.classes = classes
        self.world = world
        kept = max(BUDGET // (8 * samples), _FEWEST_KEPT)
        is_dense = classes <= 2 * kept
        shape = samples + 1, classes if is_dense else kept  # the last row takes the writes of filler rows
        self.register_buffer("values", torch.zeros(shape, device=world.device))
        self.register_buffer("columns", None if is_dense else torch.zeros_like(self.values, dtype=torch.int32))

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        if self.columns is None:
            return self.values[ids]
        return self.values.new_zeros(len(ids), self.classes).scatter_add_(1, self.columns[ids].long(), self.values[ids])

    def candidates(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the columns that the rows keep, and their values."""
        if self.columns is None:
            return torch.arange(self.classes, device=ids.device).expand(len(ids), -1), self.values[ids]
        return self.columns[ids].long(), self.values[ids]

    def write(self, batch: Batch, rows: torch.Tensor) -> None:
        """Store the rows of every rank's batch. No sample may be in it twice, other than as filler."""
        ids = torch.where(batch.weights > 0, batch.ids, len(self.values) - 1)
        self._store(self.world.gather(ids), *map(self.world.gather, self._compress(rows)))
        self.values[-1].zero_()

    def write_everywhere(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Store rows that every rank already has."""
        self._store(ids, *self._compress(rows))

    def _compress(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.columns is None:
            return (rows.detach(),)
        columns = rows.detach().abs().topk(self.values.shape[1]).indices
        return rows.detach().gather(1, columns), columns.int()

    def _store(self, ids: torch.Tensor, values: torch.Tensor, columns: torch.Tensor | None = None) -> None:
        self.values[ids] = values
        if self.columns is not None and columns is not None:
            self.columns[ids] = columns
