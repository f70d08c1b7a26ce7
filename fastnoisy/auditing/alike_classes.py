"""Pairs of classes that may really be one: their images differ from the other classes', but not from each other's."""

import numpy as np

from fastnoisy.auditing.sketches import unit_rows
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sides import folds

_MOST_SAMPLES = 2000
"""Of a class. They give an AUC to within 0.01."""
_FEWEST_SAMPLES = 10
"""In each half of a class."""
_HIGHEST_AUC = 0.65
"""The upper confidence bound between the two. Classes that people confuse 40% of the time are still above it."""
_Z_95_ONE_SIDED = 1.64
_LOWEST_AUC_TO_OTHERS = 0.75
"""Features that cannot tell the pair from the other classes are too weak to say anything."""
_CLASSES_AT_ONCE = 1024


def find_alike_classes(sketches: np.ndarray, known: Labels) -> list[tuple[int, int]]:
    """Compare each class with its nearest one. `sketches` is by id."""
    labels = known.best()
    ids = np.flatnonzero(labels != ABSENT)
    ids = ids[np.argsort(labels[ids], kind="stable")]
    halves = np.zeros(len(labels), bool)
    halves[ids] = folds(known.groups[ids], 2, "alike classes") == 1
    members = [_thinned(own) for own in np.split(ids, np.flatnonzero(np.diff(labels[ids])) + 1)]
    members = [own for own in members if np.bincount(halves[own], minlength=2).min() >= _FEWEST_SAMPLES]
    if len(members) < 2:
        return []

    everyone = _thinned(ids)
    is_verified = known.verified != ABSENT
    alike = []
    for first, second in _nearest_pairs(np.array([sketches[own].mean(0) for own in members])):
        one = members[first]
        other = members[second]
        if _held_out_auc(sketches, one, other, halves) + _margin(one, other) > _HIGHEST_AUC:
            continue
        if _verified_differ(sketches, one[is_verified[one]], other[is_verified[other]], halves):
            continue
        pair = int(labels[one[0]]), int(labels[other[0]])
        rest = everyone[~np.isin(labels[everyone], pair)]
        has_rest = np.bincount(halves[rest], minlength=2).min() >= _FEWEST_SAMPLES
        if not has_rest or _held_out_auc(sketches, np.append(one, other), rest, halves) >= _LOWEST_AUC_TO_OTHERS:
            alike.append(pair)
    return alike


def _margin(one: np.ndarray, other: np.ndarray) -> float:
    """Return how far chance may move the AUC between two samples of one distribution."""
    return _Z_95_ONE_SIDED * float(np.sqrt((len(one) + len(other) + 1) / (12 * len(one) * len(other))))


def _verified_differ(sketches: np.ndarray, one: np.ndarray, other: np.ndarray, halves: np.ndarray) -> bool:
    """Heavy noise can mix two classes' given labels thoroughly. Their verified samples then still differ."""
    if not all(np.bincount(halves[own], minlength=2).all() for own in (one, other)):
        return False
    return _held_out_auc(sketches, one, other, halves) - _margin(one, other) > 0.5


def _thinned(ids: np.ndarray) -> np.ndarray:
    return ids[:: len(ids) // _MOST_SAMPLES + 1]


def _nearest_pairs(centres: np.ndarray) -> list[tuple[int, int]]:
    centres = unit_rows(centres)
    pairs = set()
    for start in range(0, len(centres), _CLASSES_AT_ONCE):
        cosines = centres[start : start + _CLASSES_AT_ONCE] @ centres.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        for own, nearest in enumerate(cosines.argmax(1).tolist(), start):
            pairs.add((min(own, nearest), max(own, nearest)))
    return sorted(pairs)


def _held_out_auc(sketches: np.ndarray, one: np.ndarray, other: np.ndarray, halves: np.ndarray) -> float:
    """Score each half along the difference of the means in the other half."""
    aucs = []
    for half in (False, True):
        direction = sketches[one[halves[one] != half]].mean(0) - sketches[other[halves[other] != half]].mean(0)
        higher = sketches[one[halves[one] == half]] @ direction
        lower = np.sort(sketches[other[halves[other] == half]] @ direction)
        ranks = np.searchsorted(lower, higher, "left") + np.searchsorted(lower, higher, "right")
        aucs.append(ranks.mean() / (2 * len(lower)))
    return float(np.mean(aucs))
