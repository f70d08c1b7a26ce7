"""The confusion matrix T[true, given] = P(given | true)."""

import numpy as np

from fastnoisy.hashing import uniform
from fastnoisy.shards.labels import Labels

_PRIOR_SAMPLES = 4


def estimate_confusion(labels: Labels, classes: int) -> np.ndarray:
    """Count T from the samples with both labels. A few imagined samples of symmetric noise keep every entry above 0."""
    both = labels.with_both()
    true, given = labels.verified[both], labels.given[both]
    noise = ((true != given).sum() + 1) / (len(both) + 2)
    counts = np.full((classes, classes), _PRIOR_SAMPLES * noise / (classes - 1))
    np.fill_diagonal(counts, _PRIOR_SAMPLES * (1 - noise))
    np.add.at(counts, (true, given), 1)
    return counts / counts.sum(1, keepdims=True)


def draw_given(confusion: np.ndarray, true: np.ndarray, ids: np.ndarray, *key: int | str) -> np.ndarray:
    """Draw a given label for each sample from its true label's row."""
    classes, true = len(confusion), true.astype(np.int64)
    # Each row sums to 1, so the running sum of the whole matrix passes through row t between t and t + 1.
    places = np.searchsorted(confusion.cumsum(), true + uniform(ids, *key), side="right")
    return np.clip(places - true * classes, 0, classes - 1)
