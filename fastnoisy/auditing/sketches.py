"""Short codes that keep the angles between features. They give neighbours without the features at hand."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fastnoisy.auditing.ranking import Parts

_WIDTH = 128
"""Bytes for each sample. The cosine of two near-duplicates then errs by less than 0.01."""
_UNIT = 127
"""The length of a code, which is the most that int8 holds."""
_ROWS_FOR_CENTRE = 8192
_ROWS_AT_ONCE = 8192


def sketch_samples(parts: "Parts", ids: np.ndarray, samples: int) -> np.ndarray:
    """Return an int8 row for each sample: its centred features, projected at random and scaled to one length.

    Only the sorted `ids` have features. The other rows are zeros.
    """
    spread_out = ids[:: len(ids) // _ROWS_FOR_CENTRE + 1]
    centre = np.concatenate([rows.float().cpu().numpy() for _, rows in parts(spread_out)]).mean(0)
    directions = np.random.default_rng(0).standard_normal((len(centre), min(_WIDTH, len(centre))), np.float32)
    projection = np.linalg.qr(directions)[0]
    sketches = np.zeros((samples, projection.shape[1]), np.int8)
    for part, rows in parts(ids):
        projected = (rows.float().cpu().numpy() - centre) @ projection
        sketches[part] = np.rint(_UNIT * unit_rows(projected))
    return sketches


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return the rows at length 1. A row of zeros stays one."""
    rows = rows.astype(np.float32, copy=False)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)


def nearest_neighbours(sketches: np.ndarray, ids: np.ndarray, count: int) -> list[list[int]]:
    """Return up to `count` other ids for each of `ids`, the nearest first. Row i of `sketches` belongs to id i.

    A row of zeros stands for a sample without features, which has no neighbours and is none.
    """
    queries = sketches[ids].astype(np.float32)
    best_scores = np.zeros((len(ids), count), np.float32)
    best_ids = np.zeros((len(ids), count), np.int64)
    for start in range(0, len(sketches), _ROWS_AT_ONCE):
        scores = queries @ sketches[start : start + _ROWS_AT_ONCE].astype(np.float32).T
        block_ids = start + np.arange(scores.shape[1])
        own = np.flatnonzero(np.isin(ids, block_ids))
        scores[own, ids[own] - start] = 0
        for query in np.flatnonzero(scores.max(1) > best_scores[:, -1]):
            better = np.flatnonzero(scores[query] > best_scores[query, -1])
            candidates = np.append(best_scores[query], scores[query, better])
            top = np.argsort(-candidates, kind="stable")[:count]
            best_scores[query] = candidates[top]
            best_ids[query] = np.append(best_ids[query], block_ids[better])[top]
    return [found[scores > 0].tolist() for found, scores in zip(best_ids, best_scores, strict=True)]
