"""From features, or from a classifier's probabilities, to a ranking of the given labels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fastnoisy.auditing.matrices import matrix_parts
from fastnoisy.posterior import Beliefs, Samples, choose_fitted, fit_label_model, fit_probability_model
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

Parts = Callable[[np.ndarray], Iterable[tuple[np.ndarray, torch.Tensor]]]
"""Yields sorted ids with their features, some at a time."""
Judged = Iterator[tuple[np.ndarray, Beliefs]]
"""Ids with their posterior, some at a time."""
_LOWEST_FLAGGED = 0.3
"""A label that is less likely than this to be wrong is a doubt, and is never flagged."""
_FEATURES_AT_ONCE = 20_000_000
"""Of the samples that are judged together: 80 MB. The search for neighbours is quicker with many."""
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Ranking:
    """The samples that have a given label or are unlabelled, most suspect first."""

    ids: np.ndarray
    error_probability: np.ndarray
    """That the given label is wrong, as it is on junk. It is 0 for unlabelled and for reviewed samples."""
    suggested: np.ndarray
    """The likeliest other class of a flagged sample, the likeliest class of an unlabelled one, or else its label."""
    flagged: np.ndarray
    junk_probability: np.ndarray
    confidence: np.ndarray
    """The posterior of the likeliest class."""
    review_value: np.ndarray
    """The probability that a person's decision changes what the sample is trained as."""
    noise_rate: float
    """The expected share of the given labels that are wrong, with junk and with those that a review has mended."""


def ids_to_fit(labels: Labels) -> np.ndarray:
    """Return the samples whose features `rank_labels` may ask for."""
    return np.flatnonzero((labels.best() != ABSENT) | labels.unlabelled | labels.junk)


def rank_labels(parts: Parts, labels: Labels, classes: int, seed: int = 0) -> Ranking:
    """Fit the label model on features, and rank with it."""
    fitted = choose_fitted(ids_to_fit(labels), labels, classes, seed)
    return _rank(_judge_features(parts, fitted, labels, classes), labels)


def _judge_features(parts: Parts, fitted: np.ndarray, labels: Labels, classes: int) -> Judged:
    features = _gather(parts, fitted)
    model = fit_label_model(Samples.of(features, fitted, labels), classes)
    at_once = min(max(1, _FEATURES_AT_ONCE // features.shape[1]), _MOST_ROWS)
    del features

    is_left = _is_ranked(labels)
    yield fitted[is_left[fitted]], model.fitted.rows(torch.from_numpy(is_left[fitted]))
    is_left[fitted] = False
    others = np.flatnonzero(is_left)
    for start in range(0, len(others), at_once):
        ids = others[start : start + at_once]
        yield ids, model.posterior(Samples.of(_gather(parts, ids), ids, labels))


def _gather(parts: Parts, ids: np.ndarray) -> torch.Tensor:
    """Fill one matrix, since joining the parts would hold them twice."""
    features = torch.empty(0)
    start = 0
    for _, rows in parts(ids):
        if not start:
            features = rows.new_empty(len(ids), rows.shape[1])
        features[start : start + len(rows)] = rows
        start += len(rows)
    return features


def rank_probabilities(probabilities: np.ndarray, ids: np.ndarray, labels: Labels, classes: int) -> Ranking:
    """Rank with a classifier's out-of-sample probabilities, whose row i belongs to ids[i]. Other samples are left out.

    Probabilities over the classes cannot show junk, so its probability is 0.
    """
    labels = labels.only(ids)
    row_of = np.zeros(len(labels.given), int)
    row_of[ids] = np.arange(len(ids))

    def samples(wanted: np.ndarray) -> Iterator[tuple[np.ndarray, Samples]]:
        for part, rows in matrix_parts(probabilities, wanted, row_of[wanted]):
            yield part, Samples.of(rows.float(), part, labels)

    fitted = choose_fitted(labels.with_any(), labels, classes, seed=0)
    model = fit_probability_model((own for _, own in samples(fitted)), classes)
    ranked = np.flatnonzero(_is_ranked(labels))
    return _rank(((part, model.posterior(own)) for part, own in samples(ranked)), labels)


def _is_ranked(labels: Labels) -> np.ndarray:
    return (labels.given != ABSENT) | labels.unlabelled


def _rank(judged: Judged, labels: Labels) -> Ranking:
    """A reviewed sample's label is settled, so it counts as noise that was there, but is no suspect any more."""
    ids = np.flatnonzero(_is_ranked(labels))
    given = labels.given[ids]
    error, junk, confidence = np.empty((3, len(ids)), np.float32)
    other_class = np.empty(len(ids), np.int32)
    for part, beliefs in judged:
        rows = np.searchsorted(ids, part)
        own_labels = torch.from_numpy(given[rows]).to(beliefs.classes)
        error[rows], other_class[rows], junk[rows], confidence[rows] = _summarize(beliefs, own_labels)

    has_given = given != ABSENT
    noise_rate = float(error[has_given].sum(dtype=float) / max(has_given.sum(), 1))
    error[~has_given | labels.reviewed[ids]] = 0
    flagged = error >= flagging_threshold(error[has_given & (labels.verified[ids] == ABSENT)])
    suggested = np.where(flagged | ~has_given, other_class, labels.best()[ids])
    review_value = 1 - np.maximum(confidence, junk)
    order = np.argsort(-error, kind="stable")
    return Ranking(
        ids=ids[order],
        error_probability=error[order],
        suggested=suggested[order],
        flagged=flagged[order],
        junk_probability=junk[order],
        confidence=confidence[order],
        review_value=review_value[order],
        noise_rate=noise_rate,
    )


def _summarize(beliefs: Beliefs, given: torch.Tensor) -> list[np.ndarray]:
    """Return the error probability, the likeliest class but the given one, the junk probability and the confidence."""
    is_given = beliefs.classes == given[:, None]
    junk = beliefs.junk()
    error = beliefs.values.masked_fill(is_given, 0).sum(1) + junk
    other_class = beliefs.with_values(beliefs.values.masked_fill(is_given, -1)).likeliest()
    return [column.cpu().numpy() for column in (error.clamp(max=1), other_class, junk, beliefs.values.amax(1))]


def flagging_threshold(errors: np.ndarray) -> float:
    """Return the probability from which flagging gives the best expected F1, which is half of that F1."""
    if not len(errors):
        return 0.5
    errors = np.sort(errors)[::-1].astype(float)
    expected_f1 = 2 * errors.cumsum() / (np.arange(1, len(errors) + 1) + errors.sum())
    return float(np.clip(expected_f1.max() / 2, _LOWEST_FLAGGED, 0.5))
