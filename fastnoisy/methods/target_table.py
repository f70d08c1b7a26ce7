"""A row of numbers for each sample, which changes only between epochs, and then as a whole.

Unlike a SampleTable, it is on no GPU and in no checkpoint. A node's ranks map one copy, and the run saves it once.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.distributed.world import World
from fastnoisy.loading.batches import to_device
from fastnoisy.methods.sample_table import compress, expand, kept_width, table_bytes
from fastnoisy.storage.arrays import blocks, shared_zeros
from fastnoisy.storage.room import require_shared_room

Rows = Mapping[str, torch.Tensor]
"""On the CPU: "values", and "columns" if a row keeps only its largest entries."""
_DTYPES = {"values": np.float32, "columns": np.int32}


class TargetTable(nn.Module):
    """Assign it to an attribute of `Method.state`, and it is saved. Ids are arrays on the host.

    Every rank must build it, and call `rewriting` and `load`, together.
    """

    def __init__(self, samples: int, classes: int, world: World) -> None:
        super().__init__()
        self.samples = samples
        self.classes = classes
        self.world = world
        # While it is rewritten, there are two.
        work = f"The table of targets for {samples:,} samples"
        world.collect(lambda: require_shared_room(2 * table_bytes(samples, classes), ranks_on_node(), work))
        self.rows: Rows = {}
        """Empty until the first write. A write replaces it, so a checkpoint's writer can keep reading the old one."""

    @property
    def is_written(self) -> bool:
        return bool(self.rows)

    def read(self, ids: np.ndarray) -> torch.Tensor:
        """Return dense rows on the device, which are 0 before the first write."""
        if not self.is_written:
            return torch.zeros(len(ids), self.classes, device=self.world.device)
        values = self._take("values", ids)
        return expand(values, self._take("columns", ids), self.classes) if "columns" in self.rows else values

    def candidates(self, ids: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the columns that the rows keep, and their values."""
        values = self._take("values", ids)
        if "columns" in self.rows:
            return self._take("columns", ids).long(), values
        return torch.arange(self.classes, device=values.device).expand(len(ids), -1), values

    def sums(self, ids: np.ndarray) -> np.ndarray:
        return self.rows["values"][torch.from_numpy(ids)].sum(1).numpy()

    def _take(self, name: str, ids: np.ndarray) -> torch.Tensor:
        return to_device(self.rows[name].numpy()[ids], self.world.device)

    @contextmanager
    def rewriting(self) -> Iterator[Callable[[np.ndarray, torch.Tensor], None]]:
        """Yield `write(ids, dense_rows)`, which every rank calls with the same ids. A row that is not written is 0.

        Until the block ends, the table still reads as it did. All nodes take rank 0's rows, since GPUs differ in their
        sums' last bits, and the ranks must agree on every choice that they make from the table.
        """
        width = kept_width(self.samples, self.classes)
        names = ["values"] if width == self.classes else ["values", "columns"]
        new, own = self._allocate(names, width)

        def write(ids: np.ndarray, rows: torch.Tensor) -> None:
            for name, part in zip(names, compress(rows, width), strict=True):
                agreed = self.world.sum(part.contiguous() if self.world.is_main else part.new_zeros(part.shape))
                if name in own:
                    new[name][ids] = agreed.cpu().numpy()

        yield write
        self.world.collect(lambda: None)  # the node's other ranks wait for the one that writes
        self.rows = {name: torch.from_numpy(array) for name, array in new.items()}

    def load(self, saved: Rows) -> None:
        """Copy saved rows. Earlier formats saved a table that was not written yet too, as zeros."""
        if not saved or not any(saved["values"][rows].any() for rows in blocks(self.samples)):
            self.rows = {}
            return
        new, own = self._allocate(sorted(saved), saved["values"].shape[1])
        for name in own:
            new[name][:] = saved[name].numpy()[: self.samples]
        self.world.collect(lambda: None)
        self.rows = {name: torch.from_numpy(array) for name, array in new.items()}

    def _allocate(self, names: list[str], width: int) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return arrays of zeros, and the names of those that this rank fills for its node."""
        token = self.world.on_main(lambda: secrets.token_hex(16))
        arrays = {}
        own = []
        for name in names:
            arrays[name], is_first = shared_zeros(f"{token} {name}", (self.samples, width), _DTYPES[name])
            if is_first:
                own.append(name)
        return arrays, own
