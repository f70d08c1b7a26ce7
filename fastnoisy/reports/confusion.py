"""A confusion matrix, cut down to what a page can show."""

from typing import Any

import numpy as np

MOST_CLASSES = 20


def confusion_view(pairs: np.ndarray, counts: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """Take (row, column) pairs with their counts. Return the rows' shares, for the classes that are confused most."""
    rows = pairs[:, 0]
    columns = pairs[:, 1]
    size = len(classes)
    is_wrong = (rows != columns) & (counts > 0)
    # Both classes of each of the largest confusions, or a matrix of many classes would show little but its diagonal.
    largest = pairs[is_wrong][np.argsort(-counts[is_wrong], kind="stable")]
    candidates = np.concatenate([largest.ravel(), np.arange(size)])
    _, firsts = np.unique(candidates, return_index=True)
    shown = np.sort(candidates[np.sort(firsts)[:MOST_CLASSES]])
    place = np.full(size, len(shown))
    place[shown] = np.arange(len(shown))
    matrix = np.zeros((len(shown) + 1,) * 2)
    np.add.at(matrix, (place[rows], place[columns]), counts)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1e-9)
    return {"classes": [classes[n] for n in shown], "shares": shares[:-1, :-1].tolist(), "hidden": size - len(shown)}
