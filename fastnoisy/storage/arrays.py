"""Arrays with a row for each sample. A large one is built a block at a time, in a file that a node's ranks share.

All are plain, writable numpy arrays. A write to a mapped one copies that page, and no other process sees it.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np
import xxhash

from fastnoisy.console import say
from fastnoisy.storage.node_files import Mapping, NodeFile, NoRoomError
from fastnoisy.storage.room import require_memory

SMALLEST_SHARED = 2**22
"""Bytes. A smaller array stays in the process's own memory."""
BLOCK = 2**16
"""Rows. A block's temporary arrays fit in a core's cache."""
_WRITTEN_AT_ONCE = 2**16
"""Bytes. Linux caches, maps and evicts a file in pieces as large as its writes, and a batch reads rows all over it."""
_SLOTS_FOR_EACH = 16
"""In the table of `among`. At most one value in 16 then passes it by chance."""
_MOST_READ_WHOLE = 2**20
_RUNS = 128
_RUN_LENGTH = 512
"""A mean of 65,536 rows from all over the data is within about 1% of the whole's."""

Pieces = Callable[[], Iterable[np.ndarray]]
"""Yields the consecutive parts of an array, and the same ones each time that it is called."""
ByBlock = Callable[[slice], np.ndarray]
"""Returns a value for each row of a block."""


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK))


def shared(key: str, count: int, dtype: Any, pieces: Pieces) -> np.ndarray:
    """Return the array that `pieces` yields. `key` must name its content, since one process builds it for all."""
    dtype = np.dtype(dtype)

    def fill(file: BinaryIO) -> None:
        for piece in pieces():
            content = np.ascontiguousarray(piece, dtype).view(np.uint8)
            for start in range(0, len(content), _WRITTEN_AT_ONCE):
                file.write(content[start : start + _WRITTEN_AT_ONCE].data)

    if file := _node_file(f"{key} {count} {dtype}", count * dtype.itemsize, fill):
        return np.ndarray(count, dtype, file.map(mmap.ACCESS_COPY))
    array = np.empty(count, dtype)
    start = 0
    for piece in pieces():
        array[start : start + len(piece)] = piece
        start += len(piece)
    return array


def shared_zeros(key: str, shape: tuple[int, ...], dtype: Any) -> tuple[np.ndarray, bool]:
    """Return zeros in which the node's processes see each other's writes, and whether this one came first."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if file := _node_file(key, size, lambda file: None):
        return np.ndarray(shape, dtype, file.map(mmap.ACCESS_WRITE)), file.is_new
    return np.zeros(shape, dtype), True


def _node_file(key: str, size: int, fill: Callable[[BinaryIO], None]) -> NodeFile | None:
    if size == 0 or size < SMALLEST_SHARED:
        return None
    try:
        return NodeFile(key, size, fill)
    except NoRoomError as error:
        remedy = f"Set TMPDIR to a roomy local disk ({error})"
        require_memory(size, 1, "An array with a row for each sample", remedy)
        _say_once(f"Large arrays stay in each process's own memory. {remedy}.")
        return None


@cache
def _say_once(message: str) -> None:
    say(message)


def content_name(array: np.ndarray) -> str:
    """Return a part of a key, which changes with the array's values."""
    return f"{array.dtype} {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)}"


def converted(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Return an array's values in another type."""
    return shared(content_name(array), len(array), dtype, lambda: (array[rows] for rows in blocks(len(array))))


def ids_where(count: int, test: ByBlock) -> np.ndarray:
    """Return the ids below `count` that pass the test, sorted. Equal lists share one file, however they were found."""
    bits = []
    digest = xxhash.xxh3_128()
    found = 0
    for rows in blocks(count):
        passes = test(rows)
        found += int(np.count_nonzero(passes))
        bits.append(np.packbits(passes))
        if bits[-1].any():  # padded, and with no empty block, so that the digest does not depend on `count`
            digest.update(rows.start.to_bytes(8) + bits[-1].tobytes().ljust(BLOCK // 8, b"\0"))

    def pieces() -> Iterator[np.ndarray]:
        for rows, packed in zip(blocks(count), bits, strict=True):
            yield np.flatnonzero(np.unpackbits(packed).view(bool)) + rows.start

    return shared(f"ids {digest.hexdigest()}", found, np.int64, pieces)


def count_where(count: int, test: ByBlock) -> int:
    return sum(int(np.count_nonzero(test(rows))) for rows in blocks(count))


def member_of(ids: np.ndarray) -> ByBlock:
    """Return the test of whether an id is among the sorted `ids`."""

    def test(rows: slice) -> np.ndarray:
        first, last = np.searchsorted(ids, [rows.start, rows.stop])
        is_member = np.zeros(rows.stop - rows.start, bool)
        is_member[ids[first:last] - rows.start] = True
        return is_member

    return test


def among(wanted: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return `np.isin(block, wanted)` as a function of the block, for hashes such as digests and groups.

    A table of their low bits rules out most of a block, which is several times as fast as searching for all of it.
    """
    wanted = np.unique(wanted)
    mask = 2 ** (_SLOTS_FOR_EACH * len(wanted)).bit_length() - 1
    may_occur = np.zeros(mask + 1, bool)
    may_occur[wanted & mask] = True

    def test(block: np.ndarray) -> np.ndarray:
        occurs = may_occur[block & mask]
        suspects = block[occurs]
        occurs[occurs] = wanted[np.searchsorted(wanted, suspects).clip(max=len(wanted) - 1)] == suspects
        return occurs

    return test


def by_value(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each value that occurs, in rising order, with the places that have it."""
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True))


def spread(count: int) -> np.ndarray:
    """Return all places below `count`, or, of very many, enough for an estimate. They are in runs, on few pages."""
    if count <= _MOST_READ_WHOLE:
        return np.arange(count)
    starts = np.linspace(0, count - _RUN_LENGTH, _RUNS).astype(np.int64)
    return (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()


def filtered(ids: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return those of the sorted `ids` that pass the test, which gets consecutive runs of them."""

    def test_block(rows: slice) -> np.ndarray:
        first, last = np.searchsorted(ids, [rows.start, rows.stop])
        passes = np.zeros(rows.stop - rows.start, bool)
        if first < last:
            passes[ids[first:last] - rows.start] = test(ids[first:last])
        return passes

    return ids_where(_end(ids), test_block)


def union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ids that are in either of two sorted lists."""
    in_first = member_of(first)
    in_second = member_of(second)
    return ids_where(max(_end(first), _end(second)), lambda rows: in_first(rows) | in_second(rows))


def difference(ids: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Return the ids of one sorted list that are not in another."""
    is_listed = member_of(ids)
    is_removed = member_of(removed)
    return ids_where(_end(ids), lambda rows: is_listed(rows) & ~is_removed(rows))


def _end(ids: np.ndarray) -> int:
    return int(ids[-1]) + 1 if len(ids) else 0


def assign(array: np.ndarray, values: ByBlock) -> None:
    """Overwrite an array, but write only the entries that change. The pages of the others stay shared."""
    for rows in blocks(len(array)):
        new = values(rows)
        if (differs := array[rows] != new).any():
            np.copyto(array[rows], new, where=differs)


def variant(array: np.ndarray, values: ByBlock) -> np.ndarray:
    """Return a new array of `values`. It takes memory only where it differs from a mapped `array`, or else from 0."""
    if isinstance(array.base, Mapping):
        result = np.ndarray(array.shape, array.dtype, array.base.file.map(mmap.ACCESS_COPY))
    else:
        result = np.zeros(array.shape, array.dtype)
    assign(result, values)
    return result
