"""Images that are copies, or whose features are nearly the same, in time that is linear in the samples."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from fastnoisy.auditing.sketches import unit_rows
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.grouping import components

SIMILARITY = 0.97
"""The least cosine between centred features."""
_ORDERS = 8
_BITS_FOR_ORDERS = 16
"""The length of the number of samples up to which those are enough. Each further bit takes one more order."""
_NEIGHBOURS = 6
"""In each order, a sample is compared with this many of the next."""
_DEVIATIONS = 5
"""By which a pair's differing signs may exceed their mean at the least similarity, before it is passed over."""
_ROWS_AT_ONCE = 2**14
_BITS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.int64)


class Duplicates(NamedTuple):
    pairs: np.ndarray
    """Enough pairs of ids to connect each group, the most similar first."""
    similarity: np.ndarray
    """It is 1 for the copies that sharding has found."""
    groups: np.ndarray
    """For each id, the least id of its group, or ABSENT."""


def find_near_duplicates(sketches: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of the sorted `ids` and their similarities, the most similar first. `sketches` is by id.

    Samples are sorted by the signs of random projections, several times over, and compared with their neighbours.
    That may miss a pair, and invents none.
    """
    width = sketches.shape[1]
    signs = _packed_signs(sketches, ids)
    # One partner for each image is enough to show a group, and bounds the result.
    similarity = np.zeros(len(ids), np.float32)
    partner = np.zeros(len(ids), np.int64)
    for order in _orders(signs, width):
        for first, second in _pairs_with_like_signs(signs, order, width):
            cosines = np.einsum("ij,ij->i", unit_rows(sketches[ids[first]]), unit_rows(sketches[ids[second]]))
            is_later = (cosines == similarity[second]) & (first > partner[second])
            better = np.flatnonzero((cosines >= SIMILARITY) & ((cosines > similarity[second]) | is_later))
            better = better[np.lexsort((first[better], cosines[better]))]  # of two writes to one place, the last stays
            similarity[second[better]] = cosines[better]
            partner[second[better]] = first[better]
    found = np.flatnonzero(similarity)
    found = found[np.argsort(-similarity[found], kind="stable")]
    return ids[np.stack([partner[found], found], 1)], similarity[found].astype(float).clip(max=1)


def _packed_signs(sketches: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the signs of each sample's sketch as the bits of 64-bit words, (sample, word)."""
    signs = np.zeros((len(ids), 8 * math.ceil(sketches.shape[1] / 64)), np.uint8)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        packed = np.packbits(sketches[ids[start : start + _ROWS_AT_ONCE]] > 0, axis=1)
        signs[start : start + len(packed), : packed.shape[1]] = packed
    return signs.view(np.uint64)


def _orders(signs: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Yield the samples sorted by a few of their signs, each time by others."""
    generator = torch.Generator().manual_seed(0)
    row_bits = len(signs).bit_length()
    key_bits = min(row_bits + 4, width, 63 - row_bits)
    for _ in range(_ORDERS + max(row_bits - _BITS_FOR_ORDERS, 0)):
        # A sample's row is the low part of its key, since sorting numbers is several times quicker than `argsort`.
        worth = np.zeros(64 * signs.shape[1], np.int64)
        worth[torch.randperm(width, generator=generator)[:key_bits].numpy()] = 1 << (row_bits + np.arange(key_bits))
        worth_of_bytes = worth.reshape(-1, 8) @ _BITS_OF_BYTES.T
        keys = np.arange(len(signs))
        for start in range(0, len(signs), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            for table, column in zip(worth_of_bytes, signs[block].view(np.uint8).T, strict=True):
                keys[block] += table.take(column)
        keys.sort()
        keys &= (1 << row_bits) - 1
        yield keys


def _pairs_with_like_signs(signs: np.ndarray, order: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the lower and the higher rows of the neighbours in `order` that may be near-duplicates.

    A random projection of two vectors differs in sign with a probability of their angle over pi.
    """
    chance = math.acos(SIMILARITY) / math.pi
    most = width * chance + _DEVIATIONS * math.sqrt(width * chance * (1 - chance))
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[start : start + _ROWS_AT_ONCE + _NEIGHBOURS]
        words = signs.take(rows, axis=0).T.copy()
        for gap in range(1, min(_NEIGHBOURS + 1, len(rows))):
            close = np.flatnonzero(_count_bits(words[:, gap:] ^ words[:, :-gap]).sum(0) <= most)
            if len(close):
                yield np.minimum(rows[close], rows[close + gap]), np.maximum(rows[close], rows[close + gap])


def _count_bits(words: np.ndarray) -> np.ndarray:
    """Count the ones in each word, by pairs, nibbles and bytes. NumPy 1 lacks `bitwise_count`."""
    words = words - ((words >> 1) & 0x5555555555555555)
    words = (words & 0x3333333333333333) + ((words >> 2) & 0x3333333333333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


def group_duplicates(
    copies: np.ndarray, ids: np.ndarray, pairs: np.ndarray, similarity: np.ndarray, is_audited: np.ndarray
) -> Duplicates:
    """Join the copies among `ids` with the similar pairs. Keep the groups that have an audited sample."""
    _, firsts, inverse = np.unique(copies[ids], return_index=True, return_inverse=True)
    copy_pairs = np.stack([ids[firsts][inverse], ids], 1)
    copy_pairs = copy_pairs[copy_pairs[:, 0] != copy_pairs[:, 1]]
    is_new = copies[pairs[:, 0]] != copies[pairs[:, 1]]
    pairs = np.concatenate([copy_pairs, pairs[is_new]])
    similarity = np.concatenate([np.ones(len(copy_pairs)), similarity[is_new]])

    roots = components(len(copies), pairs)
    is_kept = (np.bincount(roots) > 1) & (np.bincount(roots, is_audited) > 0)
    kept_pairs = is_kept[roots[pairs[:, 0]]]
    return Duplicates(pairs[kept_pairs], similarity[kept_pairs], np.where(is_kept[roots], roots, ABSENT))


def is_mixed(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return for each id whether its group has two different values, not counting ABSENT."""
    counted = (groups != ABSENT) & (values != ABSENT)
    distinct = np.unique(np.stack([groups[counted], values[counted]], 1), axis=0)
    return (groups != ABSENT) & (np.bincount(distinct[:, 0], minlength=len(groups)) > 1)[groups]
