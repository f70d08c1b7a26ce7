"""What a classifier said of some samples, beside their labels, and the accuracies that follow."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_Z_95 = 1.959964
_ENOUGH_VERIFIED = 1000
"""So many samples put an accuracy within about 3 points, whatever share of the split they are."""


@dataclass(frozen=True)
class Predictions:
    """Arrays with a row for each id. The optional ones are None unless they were asked for."""

    ids: np.ndarray
    truth: np.ndarray
    """The best label."""
    predicted: np.ndarray
    """From the image alone."""
    with_given_label: np.ndarray | None = None
    """The prediction that also reads the given label, and ABSENT where there is none."""
    confidence: np.ndarray | None = None
    """The probability of the predicted class."""
    in_top_five: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray) -> "Predictions":
        columns: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        return Predictions(**{name: column[rows] for name, column in columns.items() if column is not None})

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.truth

    def headline(self, dataset: Dataset) -> "Predictions":
        return self[headline_samples(dataset, self.ids)[0]]

    def confusions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs (label, prediction) that occur, and their counts."""
        return np.unique(np.stack([self.truth, self.predicted], 1), axis=0, return_counts=True)


def summarise(predictions: Predictions, dataset: Dataset, labels: Labels, classes: list[str]) -> dict[str, Any]:
    """Score the headline samples. Under `other` is the figure that was not chosen."""
    headline, other = (predictions[rows] for rows in headline_samples(dataset, predictions.ids))
    result = accuracy(headline.right)
    result["labels"] = label_kind(labels, headline.ids)
    result["unscored"] = len(predictions) - len(headline)
    if len(other):
        result["other"] = accuracy(other.right) | {"labels": label_kind(labels, other.ids)}
    totals = np.bincount(headline.truth, minlength=len(classes)).tolist()
    hits = np.bincount(headline.truth[headline.right], minlength=len(classes)).tolist()
    result["per_class"] = {
        name: {"samples": total, "correct": hit, "accuracy": hit / total if total else None}
        for name, total, hit in zip(classes, totals, hits, strict=True)
    }
    if (corrected := headline.with_given_label) is not None:
        result["with_given_label"] = accuracy((corrected == headline.truth)[corrected != ABSENT])
    return result


def headline_samples(dataset: Dataset, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the ids for the headline score, and for the figure beside it. The second may be empty.

    A review picks suspects, so it changes labels, but never which samples count as the verified ones.
    """
    verified = dataset.came_verified[ids]
    everything = np.ones(len(ids), bool)
    if verified.all():
        return everything, ~everything
    covers_split = verified.sum() >= min(len(ids) / 2, _ENOUGH_VERIFIED)
    return (verified, everything) if covers_split else (everything, verified)


def label_kind(labels: Labels, ids: np.ndarray) -> str:
    """Return "verified" or "given" if these samples are all scored by such labels, and otherwise "best"."""
    is_verified = labels.verified[ids] != ABSENT
    return "verified" if is_verified.all() else "best" if is_verified.any() else "given"


def accuracy(right: np.ndarray) -> dict[str, Any]:
    samples = len(right)
    correct = int(right.sum())
    interval = wilson_interval(correct, samples)
    return {"samples": samples, "correct": correct, "accuracy": correct / samples, "confidence_interval": interval}


def wilson_interval(correct: int, samples: int) -> list[float]:
    """Return the 95% score interval of a proportion."""
    centre = (correct + _Z_95**2 / 2) / (samples + _Z_95**2)
    radius = _Z_95 * math.sqrt(correct * (samples - correct) / samples + _Z_95**2 / 4) / (samples + _Z_95**2)
    return [max(centre - radius, 0.0), min(centre + radius, 1.0)]
