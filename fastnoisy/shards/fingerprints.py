"""Perceptual fingerprints, which a re-encoded or resized copy shares with its original, and the search for them.

A fingerprint is the lowest cosine frequencies of the whole image. It knows no size, and compression hardly moves it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fastnoisy.randomness import uniform

_FREQUENCIES = 10
_ROWS, _COLUMNS = np.nonzero(np.add.outer(*2 * [np.arange(_FREQUENCIES)]) < _FREQUENCIES)
_DETAIL = (_ROWS * _FREQUENCIES + _COLUMNS)[1:]
"""Which of the brightness's frequencies are kept, other than its mean."""
_EMPHASIS = np.hypot(_ROWS, _COLUMNS)[1:].astype(np.float32)
"""A photo's amplitudes fall with their frequency. This evens them, so that an outline alone makes no match."""
_TINT = [0, 1, _FREQUENCIES]
"""The mean and the two slopes, which are kept for each of red, green and blue."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_UNIT = 16
"""A grey level, as it is stored. No weighted amplitude then overflows 16 bits."""
LENGTH = len(_DETAIL) + 3 * len(_TINT)
DTYPE = np.dtype("<i2")

FEWEST_PIXELS = 16
"""On a side of a miniature, to carry those frequencies."""
_TOLERANCE = 0.12
"""How far a copy's detail may be from the original's, as a share of its length. Different photos are at 0.2 or more."""
_WIDEST_GAP = 14 * _UNIT
"""Between the details. It parts objects on a plain ground, whose strong outlines would earn a wide tolerance."""
_TINT_TOLERANCE = 5 * _UNIT
_LEAST_DETAIL = 8 * _UNIT
"""With less, an image is blank but for its compression noise, and only the same bytes are a copy of it."""
_TABLES = 8
_SHARED_BITS = 16
"""Keys that differ sooner are not compared. A copy's key has them in half of the tables or more."""
_MOST_FLIPPED_BITS = 8
"""Of a key's 64 bits. A copy at the tolerance flips 2 or 3."""
_BIT_COUNTS = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, dtype=np.uint8)
_NEIGHBOURS = np.arange(-2, 3)
CACHED_ROWS = 1024
_CACHED_VALUES = 2**16
"""Rows and pixel values at a time, so that the work stays in the processor's cache."""


class Miniature(NamedTuple):
    pixels: np.ndarray
    """uint8 (row, column, RGB). Each is the mean of a square of the image."""
    height: float
    width: float
    """The image's extent in these pixels. The last row and column may reach past it."""


def fingerprints_of(miniatures: Sequence[Miniature]) -> np.ndarray:
    """Return a row for each image. Those of one size share their matrix products."""
    sizes = defaultdict(list)
    for number, miniature in enumerate(miniatures):
        sizes[miniature.pixels.shape, miniature.height, miniature.width].append(number)
    spectra = np.empty((len(miniatures), _FREQUENCIES, 3, _FREQUENCIES), np.float32)
    for (shape, _, _), numbers in sizes.items():
        step = max(1, _CACHED_VALUES // math.prod(shape))
        for start in range(0, len(numbers), step):
            batch = numbers[start : start + step]
            spectra[batch] = _spectra([miniatures[number] for number in batch])
    colours = spectra.transpose(2, 0, 1, 3).reshape(3, len(miniatures), _FREQUENCIES**2)
    detail = np.tensordot(_LUMA, colours, 1)[:, _DETAIL] * _EMPHASIS
    return np.rint(np.hstack([detail, *colours[:, :, _TINT]]) * _UNIT).astype(DTYPE)


def _spectra(alike: list[Miniature]) -> np.ndarray:
    """Return the amplitudes by (image, vertical frequency, colour, horizontal frequency)."""
    pixels = np.array([miniature.pixels for miniature in alike]).astype(np.float32)
    count, rows, columns, _ = pixels.shape
    down = _cosines(rows, alike[0].height) @ pixels.reshape(count, rows, -1)
    down = down.reshape(-1, columns, 3).swapaxes(1, 2).reshape(-1, columns)
    return (down @ _cosines(columns, alike[0].width).T).reshape(count, _FREQUENCIES, 3, _FREQUENCIES)


@lru_cache(4096)
def _cosines(pixels: int, extent: float) -> np.ndarray:
    """Return the weights (frequency, pixel) that take a line of pixels to its amplitudes."""
    edges = np.minimum(np.arange(pixels + 1) / extent, 1)
    widths = np.diff(edges)
    centres = (edges[1:] + edges[:-1]) / 2
    frequencies = np.arange(_FREQUENCIES)[:, None]
    carried = frequencies < extent
    damping = np.sinc(frequencies * carried * widths / 2)  # which averaging over a pixel has caused
    weights = np.cos(np.pi * frequencies * centres) * widths * carried / damping
    weights[1:] -= weights[1:].sum(1, keepdims=True) * widths  # so that a flat line has no amplitude
    return weights.astype(np.float32)


class Matcher:
    """Finds copies among these fingerprints, at a cost for each query that hardly grows with their number.

    They are sorted by the signs of random projections, several times over. A query is compared with the few that it
    falls between, so no crowd of look-alikes can slow the search.
    """

    def __init__(self, fingerprints: np.ndarray) -> None:
        self._fingerprints = fingerprints
        rows, self._keys = _hash_detailed(fingerprints)
        self._rows = np.empty(self._keys.shape, np.int32)
        for table, keys in enumerate(self._keys):
            order = np.argsort(keys)
            self._rows[table] = rows[order]
            self._keys[table] = keys[order]

    def matches(self, queries: np.ndarray) -> np.ndarray:
        """Return pairs of a query's row and the row of a copy of it. Of many copies, a query gets some."""
        rows, keys = _hash_detailed(queries)
        pairs = [np.empty((0, 2), np.int64)]
        for own, known, known_rows in zip(keys, self._keys, self._rows, strict=True):
            if len(known):
                places = (np.searchsorted(known, own)[:, None] + _NEIGHBOURS).clip(0, len(known) - 1)
                asking, neighbour = np.nonzero(_are_close(own[:, None], known[places]))
                pairs.append(np.stack([rows[asking], known_rows[places[asking, neighbour]]], 1))
        return self._confirmed(queries, np.concatenate(pairs))

    def _confirmed(self, queries: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        is_copy = np.empty(len(pairs), bool)
        for start in range(0, len(pairs), CACHED_ROWS):
            first, second = pairs[start : start + CACHED_ROWS].T
            is_copy[start : start + CACHED_ROWS] = are_copies(queries[first], self._fingerprints[second])
        return pairs[is_copy]


@cache
def _projection() -> np.ndarray:
    weights = uniform(np.arange(len(_DETAIL) * _TABLES * 64), "fingerprints") - 0.5
    return weights.reshape(len(_DETAIL), -1).astype(np.float32)


def hash_keys(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows are not blank, and all rows' keys by (table, row)."""
    has_detail = np.empty(len(fingerprints), bool)
    keys = np.empty((_TABLES, len(fingerprints)), np.uint64)
    for start in range(0, len(fingerprints), CACHED_ROWS):
        block = slice(start, start + CACHED_ROWS)
        detail = fingerprints[block, : len(_DETAIL)].astype(np.float32)
        has_detail[block] = _squares(detail) >= _LEAST_DETAIL**2
        keys[:, block] = np.packbits(detail @ _projection() > 0, axis=1).view(">u8").T
    return has_detail, keys


def _hash_detailed(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that are not blank, and their keys."""
    has_detail, keys = hash_keys(fingerprints)
    return np.flatnonzero(has_detail), keys.compress(has_detail, axis=1)


def close_neighbours(keys: np.ndarray) -> np.ndarray:
    """Return the pairs of places among one table's sorted keys that may be copies."""
    pairs = [np.empty((0, 2), np.int64)]
    for gap in _NEIGHBOURS[_NEIGHBOURS > 0]:
        for start in range(0, len(keys), _CACHED_VALUES):
            block = keys[start : start + _CACHED_VALUES + gap]
            places = start + np.flatnonzero(_are_close(block[:-gap], block[gap:]))
            pairs.append(np.stack([places, places + gap], 1))
    return np.concatenate(pairs)


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare fingerprints row by row."""
    first = first.astype(np.float32)
    second = second.astype(np.float32)
    gaps = first - second
    count = len(_DETAIL)
    detail = np.minimum(_squares(first[:, :count]), _squares(second[:, :count]))
    has_same_detail = _squares(gaps[:, :count]) <= np.minimum(_TOLERANCE**2 * detail, _WIDEST_GAP**2)
    return has_same_detail & (_squares(gaps[:, count:]) <= _TINT_TOLERANCE**2)


def _are_close(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Sift by the keys, which lie in order: fetching every neighbour's fingerprint would miss the processor's cache."""
    flipped = keys ^ others
    are_close = flipped < np.uint64(2 ** (64 - _SHARED_BITS))
    counts = _BIT_COUNTS.take(flipped[are_close].view(np.uint16))
    are_close[are_close] = counts[::4] + counts[1::4] + counts[2::4] + counts[3::4] <= _MOST_FLIPPED_BITS
    return are_close


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
