"""Dividing samples by group. Every held-out set, share and fold is drawn here, from the groups' numbers and no id."""

import numpy as np

from fastnoisy.randomness import hash_ids, stratified, uniform


def lots(groups: np.ndarray, *key: int | str) -> np.ndarray:
    """Return a number in [0, 1) for each sample, which depends on its group alone."""
    return uniform(groups, *key)


def folds(groups: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Return a fold for each sample, which depends on its group alone."""
    return (hash_ids(groups, *key) % np.uint64(count)).astype(np.int64)


def draw_groups(groups: np.ndarray, strata: np.ndarray, share: float, *key: int | str) -> np.ndarray:
    """Return a share of the samples' groups, at least one, with the same share of each stratum to within one group."""
    order = np.lexsort((strata, groups))
    numbers, firsts = np.unique(groups[order], return_index=True)
    count = min(max(1, round(share * len(numbers))), len(numbers))
    return stratified(numbers, strata[order][firsts], count, *key)
