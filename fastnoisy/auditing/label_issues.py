"""`find_label_issues`: the audit's ranking for arrays, and the checks of a user's own features and probabilities."""

from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest

from fastnoisy.auditing.limits import check_size
from fastnoisy.auditing.matrices import matrix_parts
from fastnoisy.auditing.ranking import rank_labels, rank_probabilities
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_ROWS_AT_A_TIME = 8192
"""So that a memory-mapped array is never copied whole."""
_SUM_TOLERANCE = 0.02
"""How far a row of probabilities may be from summing to 1. It allows for half precision and for rounded text."""


def find_label_issues(
    labels: ArrayLike, *, features: ArrayLike | None = None, probabilities: ArrayLike | None = None
) -> dict[str, np.ndarray]:
    """Find the wrong labels among `labels`, from either `features` or out-of-sample `probabilities`.

    Labels are integers or strings, with -1, None, NaN or "" for a sample that has none. Column k of `probabilities`
    belongs to the integer k, or to the kth string in sorted order. The result's columns are in the input's order:
    error_probability, suggested_label, flagged, junk_probability, confidence and review_value.
    """
    if (features is None) == (probabilities is None):
        raise FastnoisyError("Pass exactly one of features= and probabilities=.")
    values, has_label = _read_labels(labels)
    names, numbers = np.unique(values, return_inverse=True)
    check_size(len(has_label), len(names))  # before the matrix is read
    if probabilities is not None:
        matrix = check_probabilities(probabilities, len(has_label))
        check_size(len(has_label), matrix.shape[1])
        names = _column_names(names, matrix.shape[1])
        numbers = np.searchsorted(names, values)
    else:
        matrix = check_features(features, len(has_label))
    if len(names) < 2:
        raise FastnoisyError("The labels must have at least 2 classes, and these have only one.")

    given = np.full(len(has_label), ABSENT)
    given[has_label] = numbers
    copies = _copies(matrix) if probabilities is None else np.arange(len(given))
    known = Labels(given, np.full_like(given, ABSENT), unlabelled=~has_label, read_copies=lambda: copies)

    if probabilities is None:
        ranking = rank_labels(partial(matrix_parts, matrix), known, len(names))
    else:
        ranking = rank_probabilities(matrix, np.arange(len(given)), known, len(names))
    input_order = np.argsort(ranking.ids)
    return {
        "error_probability": ranking.error_probability[input_order],
        "suggested_label": names[ranking.suggested[input_order]],
        "flagged": ranking.flagged[input_order],
        "junk_probability": ranking.junk_probability[input_order],
        "confidence": ranking.confidence[input_order],
        "review_value": ranking.review_value[input_order],
    }


def check_features(features: object, samples: int, name: str = "features") -> np.ndarray:
    """Return `features` as a matrix of finite numbers with a row for each sample. `name` is for the error messages."""
    try:
        matrix = _as_array(features)
    except (TypeError, ValueError) as error:
        raise FastnoisyError(f"{name} must be a matrix of numbers, with rows of one length: {error}") from error
    if matrix.dtype.kind not in "biuf":
        raise FastnoisyError(f"{name} must be a dense matrix of numbers, not of {matrix.dtype}.")
    if matrix.ndim != 2 or len(matrix) != samples or not matrix.shape[1]:
        raise FastnoisyError(
            f"{name} must be a matrix with one row for each of the {samples} samples, but its shape is {matrix.shape}."
        )
    for start in range(0, samples, _ROWS_AT_A_TIME):
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is reported
            is_finite = np.isfinite(matrix[start : start + _ROWS_AT_A_TIME].astype(np.float32)).all(1)
        if not is_finite.all():
            row = start + is_finite.argmin()
            raise FastnoisyError(
                f"Row {row} of {name} has NaN or infinity. Mend such rows, or leave their samples out."
            )
    return matrix


def check_probabilities(
    probabilities: object, samples: int, classes: int | None = None, name: str = "probabilities"
) -> np.ndarray:
    """Return `probabilities` as a matrix with a row for each sample that sums to 1, and a column for each class."""
    matrix = check_features(probabilities, samples, name)
    if classes is not None and matrix.shape[1] != classes:
        raise FastnoisyError(f"{name} must have one column for each of the {classes} classes, not {matrix.shape[1]}.")
    sums = matrix.sum(1, dtype=float)
    lowest = matrix.min(1)
    is_wrong = (lowest < 0) | (np.abs(sums - 1) > _SUM_TOLERANCE)
    if is_wrong.any():
        row = is_wrong.argmax()
        raise FastnoisyError(
            f"Each row of {name} must sum to 1, with nothing negative, but row {row} sums to {sums[row]:.3g} and its "
            f"least value is {lowest[row]:.3g}. If these are logits, apply a softmax first."
        )
    return matrix


def _as_array(values: object) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return np.asarray(values)


def _read_labels(labels: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels that are there, as integers or as strings, and which samples have one."""
    labels = _as_array(labels) if isinstance(labels, torch.Tensor) else labels
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i" and labels.ndim == 1:
        has_label = labels >= 0
        if has_label.any() and labels.min() >= ABSENT:  # nothing to complain of, so no Python object for each sample
            return labels[has_label].astype(np.int64), has_label
    # As objects, since numpy would turn the -1 in ["cat", -1] into a string.
    items = np.asarray(labels, dtype=object)
    if items.ndim != 1:
        raise FastnoisyError(
            f"labels must be a flat list with one label for each sample, but its shape is {items.shape}. "
            "For one-hot labels, pass labels.argmax(1)."
        )
    has_label = np.array([not _is_missing(item) for item in items], bool)
    present = items[has_label].tolist()
    if not present:
        raise FastnoisyError("No sample has a label, so there is nothing to check.")
    if all(isinstance(item, str) for item in present):
        return np.array(present), has_label
    for item in present:
        if not isinstance(item, int | float | np.integer | np.floating | np.bool_) or item < 0 or item % 1:
            raise FastnoisyError(
                f"labels must be all strings or all integers from 0 up, with -1 for no label, but one is {item!r}."
            )
    return np.array(present, np.int64), has_label


def _is_missing(label: object) -> bool:
    if isinstance(label, str):
        return not label
    if isinstance(label, int | float | np.number):
        return bool(label == ABSENT or np.isnan(label))
    return label is None or type(label).__name__ == "NAType"  # pandas.NA, without importing pandas


def _column_names(used: np.ndarray, columns: int) -> np.ndarray:
    """Return the label of each column of the probabilities."""
    if used.dtype.kind == "U":
        if len(used) != columns:
            raise FastnoisyError(
                f"probabilities has {columns} columns, but the labels have {len(used)} classes. "
                "Give one column for each class in sorted order, or pass the labels as column numbers."
            )
        return used
    if used[-1] >= columns:
        raise FastnoisyError(
            f"probabilities has {columns} columns, so labels must be from 0 to {columns - 1}, but one is {used[-1]}."
        )
    return np.arange(columns)


def _copies(features: np.ndarray) -> np.ndarray:
    """Return a number for each row, which equal rows share, so that a copy does not vouch for its original."""
    digests = np.fromiter((xxh3_64_intdigest(row.tobytes()) for row in features), np.uint64, len(features))
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[inverse]
