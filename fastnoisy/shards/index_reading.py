"""Reading the columns of index.parquet, a block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.checking import RESTORE
from fastnoisy.shards.format import ABSENT, footer_sha256
from fastnoisy.shards.readers import LocalReader, RemoteReader
from fastnoisy.storage import arrays
from fastnoisy.storage.spilling import spilled
from fastnoisy.storage.text_table import check_row_count
from fastnoisy.storage.urls import Place

_READ_BUFFER = 2**20
"""Bytes. Without one, Arrow holds each column of a whole row group."""
_WIDE_ROWS = 2**13
"""In a block with fingerprints: 1 MB."""


class Index:
    def __init__(self, folder: Place, entry: dict[str, Any], reader: LocalReader | RemoteReader) -> None:
        self._path = folder / entry["name"]
        self._entry = entry
        self._reader = reader
        with self.open() as (file, footer):
            if footer != entry.get("footer_sha256", footer):
                raise self._damage("does not match its checksum")
            self.rows: int = file.metadata.num_rows
            self.names: list[str] = file.schema_arrow.names
        check_row_count(folder, self.rows, "samples")

    def _damage(self, fault: str) -> FastnoisyError:
        return FastnoisyError(f"The data set is damaged: {self._path} {fault}. {RESTORE}")

    @contextmanager
    def open(self) -> Iterator[tuple[pq.ParquetFile, str]]:
        """Yield the file and its footer's checksum. An append may have replaced it since the data set was opened."""
        with self._reader.open(self._entry) as source:
            footer = footer_sha256(source)
            with self._reading():
                file = pq.ParquetFile(
                    source, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True
                )
            with file:
                yield file, footer

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise self._damage(f"cannot be read ({error})") from error

    def table(self, names: Sequence[str]) -> pa.Table:
        """A long table is mapped from a temporary file."""
        with self.open() as (file, _):
            return spilled(pa.Table.from_batches([batch]) for batch in self._batches(file, names or self.names))

    def _batches(
        self, file: pq.ParquetFile, names: Sequence[str], groups: list[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        rows = min(arrays.BLOCK, _WIDE_ROWS) if "fingerprint" in names else arrays.BLOCK
        with self._reading():
            yield from file.iter_batches(rows, groups, list(names), use_threads=False)
        pa.default_memory_pool().release_unused()

    def column(self, name: str) -> np.ndarray:
        """Return a numeric column, with ABSENT for null. A large one is mapped, and shared by the node's processes."""
        with self.open() as (file, footer):
            dtype = np.dtype(str(file.schema_arrow.field(name).type))

            def pieces() -> Iterator[np.ndarray]:
                return (numbers(batch[name]) for batch in self._batches(file, [name]))

            return arrays.shared(self._key(footer, name), file.metadata.num_rows, dtype, pieces)

    def is_set(self, name: str) -> np.ndarray:
        """Return where a column is not null."""
        with self.open() as (file, footer):

            def pieces() -> Iterator[np.ndarray]:
                return (numbers(batch[name].is_valid()) for batch in self._batches(file, [name]))

            return arrays.shared(self._key(footer, f"{name} is set"), file.metadata.num_rows, bool, pieces)

    def records(self, narrowed: Sequence[str], cut: Sequence[str]) -> np.ndarray:
        """Return columns side by side, so that one sample's values are on one page of memory.

        Those that are `narrowed` get the smallest type that holds them. Those that are `cut` keep their low 32 bits.
        """
        with self.open() as (file, footer):
            dtype = np.dtype([(name, _narrowest(file, name)) for name in narrowed] + [(name, "u4") for name in cut])

            def pieces() -> Iterator[np.ndarray]:
                for batch in self._batches(file, [*narrowed, *cut]):
                    piece = np.empty(len(batch), dtype)
                    for name in batch.schema.names:
                        piece[name] = batch[name].to_numpy()
                    yield piece

            return arrays.shared(self._key(footer, "records"), file.metadata.num_rows, dtype, pieces)

    def _key(self, footer: str, content: str) -> str:
        return f"index {self._entry['sha256']} {footer} {content}"

    def scan(self, name: str, count: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a numeric column's first `count` rows in blocks, each with its first id. None stays in memory."""
        start = 0
        with self.open() as (file, _):
            for batch in self._batches(file, [name]):
                if start < count:
                    yield start, numbers(batch[name])[: count - start]
                start += len(batch)

    def shard_sizes(self, shards: int, count: int) -> np.ndarray:
        """Return how many of the first `count` samples each shard has."""
        sizes = np.zeros(shards, np.int64)
        for _, block in self.scan("shard", count):
            first = block[0]
            last = block[-1]
            sizes[first : last + 1] += np.diff(np.searchsorted(block, np.arange(first, last + 2, dtype=block.dtype)))
        return sizes

    def rows_of(self, ids: np.ndarray, names: Sequence[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        """Yield the sorted `ids` with their rows, in blocks. Only the row groups that have one of them are read."""
        with self.open() as (file, _):
            start = 0
            for group in range(file.num_row_groups):
                end = start + file.metadata.row_group(group).num_rows
                first, last = np.searchsorted(ids, [start, end])
                for batch in self._batches(file, names, [group]) if first < last else ():
                    first, last = np.searchsorted(ids, [start, start + len(batch)])
                    if first < last:
                        yield ids[first:last], batch.take(ids[first:last] - start)
                    start += len(batch)
                start = end


def numbers(values: pa.Array) -> np.ndarray:
    return (values.fill_null(ABSENT) if values.null_count else values).to_numpy(zero_copy_only=False)


def _narrowest(file: pq.ParquetFile, name: str) -> np.dtype:
    place = file.schema_arrow.get_field_index(name)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return np.min_scalar_type(max(group.column(place).statistics.max for group in groups))
