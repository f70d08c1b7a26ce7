"""Random numbers that are pure functions of a key and a sample's id, so that no generator state is shared or saved."""

import hashlib

import numpy as np

_CACHED = 2**15
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
"""SplitMix64's constants."""
_MOST_PART_BITS = 5
"""A shuffled order has 32 parts at most. Each costs a pass over all ids, so their number must not grow with the ids."""
SMALLEST_PART = 2**19
"""Fewer ids are shuffled in one part. They take 4 MB."""


def _salt(key: tuple[int | str, ...]) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest(), "<u8")


def hash_ids(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return 64 random bits for each id (SplitMix64). Under one key, distinct ids never collide."""
    salt = _salt(key)
    out = ids.astype(np.uint64)
    for start in range(0, len(out), _CACHED):
        bits = out[start : start + _CACHED]
        bits *= np.uint64(_INCREMENT)
        bits += salt
        for shift, factor in _ROUNDS:
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(_LAST_SHIFT)
    return out


def ids_of_hashes(hashes: np.ndarray, *key: int | str) -> np.ndarray:
    """Undo `hash_ids`, step by step."""

    def unshift(bits: np.ndarray, shift: int) -> np.ndarray:
        return bits ^ (bits >> np.uint64(shift)) ^ (bits >> np.uint64(2 * shift))  # three shifts would pass 64 bits

    def divide(bits: np.ndarray, factor: int) -> np.ndarray:
        return bits * np.uint64(pow(factor, -1, 2**64))

    bits = unshift(hashes, _LAST_SHIFT)
    for shift, factor in reversed(_ROUNDS):
        bits = unshift(divide(bits, factor), shift)
    return divide(bits - _salt(key), _INCREMENT).view(np.int64)


def uniform(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return a number in [0, 1) for each id."""
    return (hash_ids(ids, *key) >> np.uint64(11)) * 2.0**-53


def shuffled(ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Return the ids in a random order, which does not depend on the order in which they came."""
    return ids[np.argsort(hash_ids(ids, *key))]


class Shuffled:
    """The order of `shuffled`, of which one part is in memory at a time. It is quick to read from start to end.

    A part is the sorted hashes that begin with the same bits. They are turned back into ids as they are taken.
    """

    def __init__(self, ids: np.ndarray, *key: int | str) -> None:
        self._ids = ids
        self._key = key
        self._bits = min((len(ids) // SMALLEST_PART).bit_length(), _MOST_PART_BITS)
        self._starts = np.zeros(1, np.int64)
        """The place in the order at which each part starts, and then the order's length. The first pass counts them."""
        self._number = -1
        self._hashes = np.empty(0, np.uint64)

    def take(self, places: np.ndarray) -> np.ndarray:
        """Return the ids at these places of the order."""
        if self._number < 0:
            self._load(0)
        numbers = np.searchsorted(self._starts, places, side="right") - 1
        hashes = np.empty(len(places), np.uint64)
        for number in sorted(np.unique(numbers).tolist(), key=lambda number: number != self._number):
            if number != self._number:
                self._load(number)
            is_here = numbers == number
            hashes[is_here] = self._hashes[places[is_here] - self._starts[number]]
        return ids_of_hashes(hashes, *self._key)

    def _load(self, number: int) -> None:
        is_first_pass = self._number < 0
        sizes = np.zeros(2**self._bits, np.int64)
        found = []
        for start in range(0, len(self._ids), _CACHED):
            hashes = hash_ids(self._ids[start : start + _CACHED], *self._key)
            parts = (hashes >> np.uint64(64 - self._bits)).view(np.int64)  # numpy shifts all 64 bits out to give 0
            found.append(hashes[parts == number])
            if is_first_pass:
                sizes += np.bincount(parts, minlength=len(sizes))
        if is_first_pass:
            self._starts = np.concatenate([[0], sizes.cumsum()])
        self._hashes = np.concatenate(found)
        self._hashes.sort()
        self._number = number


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
