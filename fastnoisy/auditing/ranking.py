"""From features to a ranking of the given labels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from fastnoisy.posterior import Samples, choose_fitted, fit_label_model
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

Parts = Callable[[np.ndarray], Iterable[tuple[np.ndarray, torch.Tensor]]]
"""Yields sorted ids with their features, some at a time."""
_LOWEST_FLAGGED = 0.3


@dataclass(frozen=True)
class Ranking:
    """The samples with a given label, most suspect first."""

    ids: np.ndarray
    error_probability: np.ndarray
    suggested: np.ndarray
    flagged: np.ndarray
    joint: np.ndarray
    """The expected counts by [true, given]."""


def rank_labels(parts: Parts, labels: Labels, classes: int, seed: int = 0) -> Ranking:
    """A reviewed sample's label is settled, so it counts as noise that was there, but is no suspect any more."""
    fitted = choose_fitted(labels.with_any(), labels, classes, seed)
    ids = labels.with_given()
    model = fit_label_model(Samples.of(torch.cat([rows for _, rows in parts(fitted)]), fitted, labels), classes)
    errors = []
    others = []
    joint = torch.zeros_like(model.confusion)
    for own, features in parts(ids):
        samples = Samples.of(features, own, labels)
        beliefs = model.posterior(samples)
        wrong = beliefs.values * (beliefs.classes != samples.given[:, None])
        errors.append(wrong.sum(1).clamp(max=1).cpu().numpy())
        others.append(beliefs.classes.gather(1, wrong.argmax(1, keepdim=True))[:, 0].cpu().numpy())
        joint.index_put_((beliefs.classes, samples.given[:, None]), beliefs.values, accumulate=True)
    error = np.concatenate(errors)
    is_reviewed = labels.reviewed[ids]
    error[is_reviewed] = 0
    flagged = error >= flagging_threshold(error[labels.verified[ids] == ABSENT])
    suggested = np.where(flagged, np.concatenate(others), labels.best()[ids])
    order = np.argsort(-error, kind="stable")
    return Ranking(ids[order], error[order], suggested[order], flagged[order], joint.cpu().numpy())


def flagging_threshold(errors: np.ndarray) -> float:
    """Return the probability from which flagging gives the best expected F1. Mere doubts are never flagged."""
    if not len(errors):
        return 0.5
    errors = np.sort(errors)[::-1].astype(float)
    expected_f1 = 2 * errors.cumsum() / (np.arange(1, len(errors) + 1) + errors.sum())
    return float(np.clip(expected_f1.max() / 2, _LOWEST_FLAGGED, 0.5))
