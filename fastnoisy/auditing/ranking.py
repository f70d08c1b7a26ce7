"""From features, or from a classifier's probabilities, to a ranking of the given labels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from fastnoisy.posterior import Beliefs, Samples, choose_fitted, fit_label_model, fit_probability_model
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

Parts = Callable[[np.ndarray], Iterable[tuple[np.ndarray, torch.Tensor]]]
"""Yields sorted ids with their features, some at a time."""
_LOWEST_FLAGGED = 0.3
"""A label that is less likely than this to be wrong is a doubt, and is never flagged."""
_MOST_PROBABILITIES = 20_000_000
"""Converted at a time: 80 MB."""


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
    joint: np.ndarray
    """The expected counts by [true, given], without junk."""
    junk_by_label: np.ndarray
    """The expected count of junk under each given label."""

    @property
    def noise_rate(self) -> float:
        """The expected share of the given labels that are wrong, with junk and with those that a review has mended."""
        labelled = self.joint.sum(dtype=float) + self.junk_by_label.sum(dtype=float)
        return float(1 - self.joint.trace(dtype=float) / labelled) if labelled else 0.0


def ids_to_fit(labels: Labels) -> np.ndarray:
    """Return the samples whose features `rank_labels` may ask for."""
    return np.flatnonzero((labels.best() != ABSENT) | labels.unlabelled | labels.junk)


def rank_labels(parts: Parts, labels: Labels, classes: int, seed: int = 0) -> Ranking:
    """Fit the label model on features, and rank with it."""
    fitted = choose_fitted(ids_to_fit(labels), labels, classes, seed)
    features = torch.cat([rows for _, rows in parts(fitted)])
    model = fit_label_model(Samples.of(features, fitted, labels), classes)
    return _rank(model.posterior, parts, labels, classes)


def rank_probabilities(probabilities: np.ndarray, ids: np.ndarray, labels: Labels, classes: int) -> Ranking:
    """Rank with a classifier's out-of-sample probabilities, whose row i belongs to ids[i]. Other samples are left out.

    Probabilities over the classes cannot show junk, so its probability is 0.
    """
    labels = labels.only(ids)
    row_of = np.zeros(len(labels.given), int)
    row_of[ids] = np.arange(len(ids))

    def parts(wanted: np.ndarray) -> Iterable[tuple[np.ndarray, torch.Tensor]]:
        for part in np.array_split(wanted, len(wanted) * classes // _MOST_PROBABILITIES + 1):
            yield part, torch.from_numpy(probabilities[row_of[part]].astype(np.float32))

    fitted = choose_fitted(labels.with_any(), labels, classes, seed=0)
    model = fit_probability_model((Samples.of(rows, part, labels) for part, rows in parts(fitted)), classes)
    return _rank(model.posterior, parts, labels, classes)


def _rank(posterior: Callable[[Samples], Beliefs], parts: Parts, labels: Labels, classes: int) -> Ranking:
    """A reviewed sample's label is settled, so it counts as noise that was there, but is no suspect any more."""
    ids = np.flatnonzero((labels.given != ABSENT) | labels.unlabelled)
    joint = np.zeros((classes, classes), np.float32)
    summaries = []
    for part, features in parts(ids):
        samples = Samples.of(features, part, labels)
        beliefs = posterior(samples)
        summaries.append(_summarize(beliefs, samples.given))
        has_label = samples.given != ABSENT
        labelled = beliefs.rows(has_label)
        cells = labelled.classes.cpu().numpy(), samples.given[has_label, None].cpu().numpy()
        np.add.at(joint, cells, labelled.values.cpu().numpy())
    error, other_class, junk, confidence = (np.concatenate(column) for column in zip(*summaries, strict=True))

    given = labels.given[ids]
    has_given = given != ABSENT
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
        joint=joint,
        junk_by_label=np.bincount(given[has_given], junk[has_given], minlength=classes),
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
