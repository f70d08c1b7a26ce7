"""Arrow tables that are too long to hold in memory. They lie in temporary files, which are mapped.

Such a table is an ordinary `pa.Table`, of which only the pages that are read take memory. The functions here read a
block of rows at a time, and hand the pages back after each. A table of one block never touches the disk.
"""

import errno
import itertools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError

T = TypeVar("T")

BLOCK_ROWS = 2**17
"""A block of the widest usual rows, img2dataset's with their addresses and captions, takes about 50 MB."""
_SCATTERED_ROWS = 500
"""That are read before the pages are handed back. Linux maps 64 kB around each value that is read."""
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class Spill:
    """Gathers tables into one. A column that some of them lack is null there."""

    def __init__(self) -> None:
        self._waiting: list[pa.Table] = []
        self._waiting_rows = 0
        self._file: BinaryIO | None = None
        self._ends = [0]

    def add(self, table: pa.Table) -> None:
        for block in blocks(table):
            self._waiting.append(block)
            self._waiting_rows += len(block)
            if self._waiting_rows > BLOCK_ROWS:
                waiting = _joined(self._waiting)
                self._write(waiting.slice(0, BLOCK_ROWS))
                self._waiting = [waiting.slice(BLOCK_ROWS)]
                self._waiting_rows -= BLOCK_ROWS

    def finish(self) -> pa.Table:
        """Return the whole. Its file has no name, and vanishes with the last of its columns."""
        rest = _joined(self._waiting)
        self._waiting = []
        if self._file is None:
            return rest.combine_chunks()
        self._write(rest)
        with self._file:
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        _maps.add(mapped)
        content = pa.py_buffer(mapped)
        tables = []
        for start, end in itertools.pairwise(self._ends):
            tables.append(pa.ipc.open_stream(content[start:end]).read_all())
            mapped.madvise(mmap.MADV_DONTNEED)
        return _joined(tables)

    def _write(self, block: pa.Table) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fastnoisy-")  # noqa: SIM115
            with pa.ipc.new_stream(self._file, block.schema) as stream:
                stream.write_table(block.combine_chunks())
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise FastnoisyError(
                f"{tempfile.gettempdir()} has no room for the list of samples. Set TMPDIR to a folder that has."
            ) from None
        self._ends.append(self._file.tell())


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def spilled(tables: Iterable[pa.Table]) -> pa.Table:
    """Join one or more tables, of which only a block is in memory at a time."""
    spill = Spill()
    for table in tables:
        spill.add(table)
    return spill.finish()


def release_pages() -> None:
    """Take the tables' pages out of this process's memory. They come back from the file when they are read again."""
    for mapped in list(_maps):
        mapped.madvise(mmap.MADV_DONTNEED)


def block_count(rows: int) -> int:
    return max(1, -(-rows // BLOCK_ROWS))


def block_slices(rows: int) -> list[slice]:
    """Cut so many rows into blocks. No rows make one empty block."""
    return [slice(number * BLOCK_ROWS, (number + 1) * BLOCK_ROWS) for number in range(block_count(rows))]


def in_blocks(values: Iterable[T]) -> Iterator[list[T]]:
    """Yield the values in lists, of which the last is short or empty."""
    values = iter(values)
    while True:
        block = list(itertools.islice(values, BLOCK_ROWS))
        yield block
        if len(block) < BLOCK_ROWS:
            return


def blocks(table: pa.Table) -> Iterator[pa.Table]:
    if len(table) <= BLOCK_ROWS:
        yield table
        return
    for rows in block_slices(len(table)):
        yield table[rows]
        release_pages()


def column_blocks(cells: pa.ChunkedArray) -> Iterator[pa.Array]:
    for block in blocks(pa.table({"": cells})):
        column = block.column(0)
        yield column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def computed(cells: pa.ChunkedArray, compute: Callable[[pa.Array], pa.Array | np.ndarray]) -> np.ndarray:
    """Return a number or a flag for each cell, from a function of a block."""
    return np.concatenate([np.asarray(compute(block)) for block in column_blocks(cells)])


def as_array(cells: pa.ChunkedArray) -> np.ndarray:
    """Copy a column of numbers into memory, and leave none of its pages there."""
    return computed(cells, lambda block: block)


def write_parquet(table: pa.Table, path: Path, **options: Any) -> None:
    """Write a row group for each block."""
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        for block in blocks(table):
            writer.write_table(block)


def nulls(count: int, kind: pa.DataType) -> pa.ChunkedArray:
    """Return a column whose blocks share their memory."""
    block = pa.nulls(min(count, BLOCK_ROWS), kind)
    return pa.chunked_array([block] * block_count(count))[:count]


def take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Return the numbered rows. Arrow's own `take` would first copy the whole table into memory."""
    if len(rows) == len(table) and (rows[1:] > rows[:-1]).all():
        return table
    return spilled(taken(table, rows))


def take_cells(cells: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    return take(pa.table({"": cells}), rows).column(0)


def taken(table: pa.Table, rows: np.ndarray) -> Iterator[pa.Table]:
    """Yield the numbered rows in blocks, at the cost of two passes whatever their order.

    As in an external sort, each of the table's blocks first gives a run of its rows, in the order in which they are
    wanted. A block of the result then needs one slice of each run.
    """
    if len(table) <= BLOCK_ROWS or not len(rows):
        source = table if len(rows) else table.schema.empty_table()
        yield from (source.take(rows[block]) for block in block_slices(len(rows)))
        return
    count = block_count(len(table))
    homes = (rows // BLOCK_ROWS).astype(np.min_scalar_type(count))
    runs = spilled(_runs(table, rows, homes))
    run_sizes = np.bincount(homes, minlength=count)
    starts = run_sizes.cumsum() - run_sizes
    for block in block_slices(len(rows)):
        sizes = np.bincount(homes[block], minlength=count)
        slices = [runs.slice(starts[home], sizes[home]) for home in np.flatnonzero(sizes)]
        places = np.empty(sizes.sum(), np.int64)
        places[np.argsort(homes[block], kind="stable")] = np.arange(len(places))
        result = pa.concat_tables(slices).take(places)
        release_pages()
        yield result
        starts += sizes


def _runs(table: pa.Table, rows: np.ndarray, homes: np.ndarray) -> Iterator[pa.Table]:
    unreleased = 0
    for home, places in enumerate(places_by_number(homes)):
        if len(places):
            start = home * BLOCK_ROWS
            yield table.slice(start, BLOCK_ROWS).take(rows[places] - start)
            unreleased += len(places)
        if unreleased >= _SCATTERED_ROWS:
            release_pages()
            unreleased = 0


def places_by_number(numbers: np.ndarray, count: int = 1) -> list[np.ndarray]:
    """Return where each of the numbers from 0 on occurs, for at least `count` of them."""
    ends = np.bincount(numbers, minlength=count).cumsum()
    return np.split(np.argsort(numbers, kind="stable"), ends[:-1])
