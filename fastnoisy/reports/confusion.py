"""A confusion matrix, cut down to what a page can show."""

from typing import Any

import numpy as np

MOST_CLASSES = 20


def confusion_view(pairs: np.ndarray, counts: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """Take (row, column) pairs with their counts. Return the rows' shares, for the classes that are confused most."""
    rows = pairs[:, 0]
    columns = pairs[:, 1]
    size = len(classes)
    wrong = counts * (rows != columns)
    trouble = np.bincount(rows, wrong, size) + np.bincount(columns, wrong, size)
    shown = np.sort(np.argsort(-trouble, kind="stable")[:MOST_CLASSES])
    place = np.full(size, len(shown))
    place[shown] = np.arange(len(shown))
    matrix = np.zeros((len(shown) + 1,) * 2)
    np.add.at(matrix, (place[rows], place[columns]), counts)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1e-9)
    return {"classes": [classes[n] for n in shown], "shares": shares[:-1, :-1].tolist(), "hidden": size - len(shown)}
