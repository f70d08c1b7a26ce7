"""A row of numbers for each sample, one for each class, which any step may change. All ranks read the same rows."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fastnoisy.distributed.world import World
from fastnoisy.errors import FastnoisyError
from fastnoisy.loading.batches import Batch
from fastnoisy.storage.arrays import BLOCK, blocks
from fastnoisy.storage.room import require_memory

BUDGET = 1_200_000_000
"""Bytes. A table that would be larger keeps only the entries of each row that are furthest from 0."""
_FEWEST_KEPT = 8
_NO_ID = -1
LARGEST_REPLICATED = 2**28
"""Bytes. A larger table is dealt among the ranks, which then exchange the rows that a step reads."""


def kept_width(samples: int, classes: int) -> int:
    """Return how many entries each row keeps. A kept entry takes 8 bytes with its column, and a dense one takes 4."""
    kept = max(BUDGET // (8 * samples), _FEWEST_KEPT)
    return classes if classes <= 2 * kept else kept


def table_bytes(samples: int, classes: int) -> int:
    width = kept_width(samples, classes)
    return samples * width * (4 if width == classes else 8)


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
    """It starts at 0. Assign it to an attribute of `Method.state`, and it is checkpointed.

    Every rank must make the same calls, with the same number of ids.
    """

    values: torch.Tensor
    columns: torch.Tensor | None

    def __init__(self, samples: int, classes: int, world: World) -> None:
        super().__init__()
        self.samples = samples
        self.classes = classes
        self.world = world
        size = table_bytes(samples, classes)
        self._holders = world.size if size > LARGEST_REPLICATED else 1
        """Sample n is row n // holders on rank n % holders."""
        world.collect(lambda: self._check_room(size))
        width = kept_width(samples, classes)
        shape = math.ceil(samples / self._holders) + 1, width  # the last row stays 0, and stands for every other id
        self.register_buffer("values", torch.zeros(shape, device=world.device))
        columns = None if width == classes else torch.zeros_like(self.values, dtype=torch.int32)
        self.register_buffer("columns", columns)

    def _check_room(self, size: int) -> None:
        work = f"This method's table for {self.samples:,} samples"
        remedy = "Use more GPUs, or --method auto, whose targets stay on disk"
        own = size // self._holders
        if self.world.device.type == "cuda" and own > (free := torch.cuda.mem_get_info(self.world.device)[0]):
            raise FastnoisyError(f"{work} needs {own / 1e9:.1f} GB on each GPU, of {free / 1e9:.1f} free. {remedy}.")
        if self.world.is_main:  # it gathers the table for a checkpoint, and copies that for the writer
            require_memory(2 * size, 1, f"{work}, in a checkpoint,", "Use --method auto, whose targets stay on disk")

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        values = self._take(self.values, ids)
        return values if self.columns is None else expand(values, self._take(self.columns, ids), self.classes)

    def write(self, batch: Batch, rows: torch.Tensor) -> None:
        """Store the rows of every rank's batch. No sample may be in it twice, other than as filler."""
        ids = self.world.gather(torch.where(batch.weights > 0, batch.ids, _NO_ID))
        places = self._own_rows(ids)
        for buffer, part in zip(self.buffers(), compress(rows, self.values.shape[1]), strict=True):
            buffer[places] = self.world.gather(part)
            buffer[-1].zero_()

    def _own_rows(self, ids: torch.Tensor) -> torch.Tensor:
        is_own = (ids != _NO_ID) & (ids % self._holders == self.world.rank % self._holders)
        return torch.where(is_own, ids // self._holders, len(self.values) - 1)

    def _take(self, buffer: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self._holders == 1:
            return buffer[ids]
        own = []
        for some in ids.split(BLOCK):
            everyones = self.world.sum(buffer[self._own_rows(self.world.gather(some))])
            own.append(everyones.chunk(self.world.size)[self.world.rank].clone())
        return torch.cat(own)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        """Give rank 0 the whole table on its CPU, so that a checkpoint suits any number of ranks."""
        if self._holders == 1:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        for name, buffer in self.named_buffers():
            length = len(buffer) if self.world.is_main else 0
            whole = torch.zeros(length, self._holders, buffer.shape[1], dtype=buffer.dtype)
            for rows in blocks(len(buffer)):
                gathered = self.world.gather(buffer[rows][None])
                if self.world.is_main:
                    whole[rows] = gathered.transpose(0, 1)
            destination[prefix + name] = whole.flatten(0, 1)[: self.samples + 1]

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *arguments: Any) -> None:
        if self._holders > 1:
            for name, buffer in self.named_buffers():
                if (whole := state_dict.get(prefix + name)) is not None:
                    own = whole[self.world.rank : self.samples : self._holders]
                    state_dict[prefix + name] = F.pad(own, (0, 0, 0, len(buffer) - len(own)))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
