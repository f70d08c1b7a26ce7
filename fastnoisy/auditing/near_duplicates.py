"""Images that are copies, or whose features are nearly the same, in time that is linear in the samples."""

from typing import NamedTuple

import numpy as np
import torch

from fastnoisy.auditing.ranking import Parts
from fastnoisy.auditing.sketches import sketch_rows
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.grouping import components

SIMILARITY = 0.97
"""The least cosine between centred features."""
_ORDERS = 8
_NEIGHBOURS = 6
"""In each order, a sample is compared with this many of the next. Together these find 98% of the pairs."""
_ROWS_AT_ONCE = 2**14


class Duplicates(NamedTuple):
    pairs: np.ndarray
    """Enough pairs of ids to connect each group, the most similar first."""
    similarity: np.ndarray
    """It is 1 for the copies that sharding has found."""
    groups: np.ndarray
    """For each id, the least id of its group, or ABSENT."""


def find_near_duplicates(parts: Parts, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of ids and their similarities, the most similar first. It may miss a pair, and invents none.

    Samples are sorted by the signs of random projections, several times over, and compared with their neighbours.
    """
    generator = torch.Generator().manual_seed(0)
    sketch = torch.from_numpy(sketch_rows(parts, ids))
    found: dict[int, tuple[float, int]] = {}
    bits = min(len(ids).bit_length() + 4, sketch.shape[1])
    for _ in range(_ORDERS):
        signs = sketch[:, torch.randperm(sketch.shape[1], generator=generator)[:bits]] > 0
        keys = torch.cat([(block * 2 ** torch.arange(bits)).sum(1) for block in signs.split(_ROWS_AT_ONCE)])
        order = keys.argsort(stable=True)
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE + _NEIGHBOURS]
            block = torch.nn.functional.normalize(sketch[rows].float())
            for gap in range(1, min(_NEIGHBOURS + 1, len(rows))):
                cosines = torch.linalg.vecdot(block[gap:], block[:-gap])
                close = (cosines >= SIMILARITY).nonzero()[:, 0]
                pairs = torch.stack([rows[close], rows[close + gap]], 1).sort(1).values
                # One partner for each image is enough to show a group, and bounds the result.
                for (first, second), cosine in zip(pairs.tolist(), cosines[close].tolist(), strict=True):
                    found[second] = max(found.get(second, (0.0, 0)), (cosine, first))
    ranked = sorted(found.items(), key=lambda item: -item[1][0])
    pairs_found = np.array([(first, second) for second, (_, first) in ranked], int).reshape(-1, 2)
    return ids[pairs_found], np.array([min(cosine, 1) for _, (cosine, _) in ranked])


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
