"""Finding the copies among all of a data set's fingerprints, which need not fit in memory."""

import numpy as np
import pyarrow as pa

from fastnoisy.shards.fingerprints import CACHED_ROWS, are_copies, close_neighbours, hash_keys
from fastnoisy.shards.format import fingerprint_rows
from fastnoisy.storage.spilling import as_array, blocks, spilled, taken


def copy_pairs(fingerprints: pa.ChunkedArray, ids: np.ndarray) -> np.ndarray:
    """Return enough pairs of places in `ids` to connect each set of copies.

    It searches as `fingerprints.Matcher` does, with one table of keys in memory at a time.
    """
    table = pa.table({"fingerprint": fingerprints})
    has_detail, *key_columns = spilled(map(_hashed, blocks(table))).columns
    searched = np.flatnonzero(as_array(has_detail)[ids]).astype(np.int32)
    pairs = []
    for column in key_columns:
        candidates = searched[_close_pairs(as_array(column)[ids][searched])]
        pairs.append(candidates[_are_copies(table, ids[candidates])])
    return np.concatenate(pairs)


def _hashed(block: pa.Table) -> pa.Table:
    has_detail, keys = hash_keys(fingerprint_rows(block["fingerprint"]))
    return pa.table({"has_detail": has_detail} | {str(number): column for number, column in enumerate(keys)})


def _close_pairs(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys)
    return order[close_neighbours(keys[order])]


def _are_copies(table: pa.Table, pairs: np.ndarray) -> np.ndarray:
    flags = [np.empty(0, bool)]
    for sides in zip(taken(table, pairs[:, 0]), taken(table, pairs[:, 1]), strict=True):
        first, second = (fingerprint_rows(side["fingerprint"]) for side in sides)
        for start in range(0, len(first), CACHED_ROWS):
            flags.append(are_copies(first[start : start + CACHED_ROWS], second[start : start + CACHED_ROWS]))
    return np.concatenate(flags)
