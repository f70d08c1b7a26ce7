"""Random numbers that are pure functions of a key and a sample's id, so that no generator state is shared or saved."""

import hashlib

import numpy as np

_CACHED = 2**15


def hash_ids(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return 64 random bits for each id (SplitMix64). Under one key, distinct ids never collide."""
    salt = np.frombuffer(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest(), "<u8")
    out = ids.astype(np.uint64)
    for start in range(0, len(out), _CACHED):
        bits = out[start : start + _CACHED]
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits += salt
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(31)
    return out


def uniform(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return a number in [0, 1) for each id."""
    return (hash_ids(ids, *key) >> np.uint64(11)) * 2.0**-53


def shuffled(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return the ids in a random order, which does not depend on the order in which they came."""
    return ids[np.argsort(hash_ids(ids, *key))]


def stratified(ids: np.ndarray, labels: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Return `count` of the ids, sorted, with each label's share kept to within one sample."""
    order = np.lexsort((hash_ids(ids, *key), labels))
    return np.sort(ids[order[((np.arange(count) + 0.5) * len(ids) / max(count, 1)).astype(np.int64)]])


def draw_from_rows(matrix: np.ndarray, rows: np.ndarray, ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Draw a column for each id, with the probabilities in its row of the matrix."""
    columns = matrix.shape[1]
    rows = rows.astype(np.int64)
    # Each row sums to 1, so the running sum of the whole matrix passes through row t between t and t + 1.
    places = np.searchsorted(matrix.cumsum(), rows + uniform(ids, *key), side="right")
    return np.clip(places - rows * columns, 0, columns - 1)
