"""What accuracy hides: figures by class, calibration, accuracy against coverage, and the commonest confusions."""

from typing import Any

import numpy as np

from fastnoisy.training.predictions import Predictions, wilson_interval

_CALIBRATION_BINS = 15
"""As in Guo et al., ICML 2017, so that the error can be compared with published ones."""
_DECIMALS = 6
"""`predict` rounds its probabilities so. A threshold then keeps the same images there as here."""


def class_figures(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Return arrays by class number. A share of nothing is NaN."""
    samples = np.bincount(truth, minlength=classes)
    guesses = np.bincount(predicted, minlength=classes)
    hits = np.bincount(truth[truth == predicted], minlength=classes)
    with np.errstate(invalid="ignore"):
        return {
            "predicted": guesses,
            "precision": hits / guesses,
            "recall": hits / samples,
            "f1": 2 * hits / (samples + guesses),
        }


def by_class(predictions: Predictions, classes: list[str]) -> dict[str, dict[str, Any]]:
    figures = class_figures(predictions.truth, predictions.predicted, len(classes))
    columns = {key: np.where(np.isnan(values), np.array(None), values).tolist() for key, values in figures.items()}
    return {name: {key: column[number] for key, column in columns.items()} for number, name in enumerate(classes)}


def macro_averages(predictions: Predictions) -> dict[str, float]:
    """Average over the classes that have samples. One that is never predicted has a precision of 0."""
    present, numbers = np.unique([predictions.truth, predictions.predicted], return_inverse=True)
    truth, predicted = numbers.reshape(2, -1)
    figures = class_figures(truth, predicted, len(present))
    has_samples = ~np.isnan(figures["recall"])
    return {
        f"macro_{key}": float(np.nan_to_num(figures[key][has_samples]).mean()) for key in ("precision", "recall", "f1")
    }


def confidence_of(predictions: Predictions) -> np.ndarray:
    assert predictions.confidence is not None
    return predictions.confidence.round(_DECIMALS)


def calibration_bins(predictions: Predictions) -> dict[str, np.ndarray]:
    """Return the samples, their mean confidence and their accuracy, in each bin of confidence that has any."""
    confidence = confidence_of(predictions)
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    _, members, samples = np.unique(bins, return_inverse=True, return_counts=True)
    return {
        "samples": samples,
        "confidence": np.bincount(members, confidence) / samples,
        "accuracy": np.bincount(members, predictions.right) / samples,
    }


def calibration_error(predictions: Predictions) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    bins = calibration_bins(predictions)
    return float(np.average(np.abs(bins["confidence"] - bins["accuracy"]), weights=bins["samples"]))


class Coverage:
    """What is kept, and how much of it is right, when only predictions of at least some probability are accepted."""

    def __init__(self, predictions: Predictions) -> None:
        thresholds, members, counts = np.unique(confidence_of(predictions), return_inverse=True, return_counts=True)
        self._thresholds = thresholds[::-1]
        self._kept = counts[::-1].cumsum()
        self._correct = np.bincount(members[predictions.right], minlength=len(counts))[::-1].cumsum()

    def curve(self, points: int) -> list[dict[str, Any]]:
        """Return rows at even steps of coverage. Equal probabilities stay together, so there may be fewer."""
        wanted = self._kept[-1] * np.arange(1, points + 1) / points
        return [self._row(place) for place in np.unique(np.searchsorted(self._kept, wanted))]

    def thresholds_for(self, precision: float) -> dict[str, Any]:
        """Return the lowest threshold at which these samples reach the precision, and the same for its interval.

        The first was picked on the samples that measure it, so new images tend to fall short. The second allows for
        that. Each is None if no threshold will do.
        """
        places = np.flatnonzero(self._correct / self._kept >= precision)[::-1]
        cautious = next((place for place in places if self._interval(place)[0] >= precision), None)
        return {
            "wanted_precision": precision,
            "measured": self._row(places[0]) if len(places) else None,
            "cautious": None if cautious is None else self._row(cautious),
        }

    def _interval(self, place: int) -> list[float]:
        return wilson_interval(int(self._correct[place]), int(self._kept[place]))

    def _row(self, place: int) -> dict[str, Any]:
        samples = int(self._kept[place])
        return {
            "threshold": float(self._thresholds[place]),
            "coverage": samples / int(self._kept[-1]),
            "samples": samples,
            "accuracy": int(self._correct[place]) / samples,
            "confidence_interval": self._interval(place),
        }


def commonest_confusions(predictions: Predictions, classes: list[str], most: int) -> list[dict[str, Any]]:
    pairs, counts = predictions[~predictions.right].confusions()
    totals = np.bincount(predictions.truth)
    order = np.argsort(-counts, kind="stable")[:most]
    return [
        {
            "label": classes[label],
            "predicted": classes[predicted],
            "samples": count,
            "share": count / int(totals[label]),
        }
        for (label, predicted), count in zip(pairs[order].tolist(), counts[order].tolist(), strict=True)
    ]


def worst_mistakes(predictions: Predictions, most: int) -> Predictions:
    """Return the wrong predictions that were made with the most confidence."""
    wrong = predictions[~predictions.right]
    return wrong[np.argsort(-confidence_of(wrong), kind="stable")[:most]]
