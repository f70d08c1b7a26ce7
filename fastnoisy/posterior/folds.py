"""Which samples the model is fitted on, and the fold of each. Copies share a fold, so none vouches for another."""

from typing import NamedTuple

import numpy as np
import torch

from fastnoisy.shards import sides
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

FOLDS = 5
"""Each head learns from four fifths of the samples, which is nearly as good as from all."""
_FITTED = 100_000
"""A linear head gains little from more samples, so the cost of a fit stops growing here."""
_FITTED_FOR_EACH_CLASS = 40
"""With thousands of classes, each still needs enough samples for its mean."""


class Samples(NamedTuple):
    """One row for each sample. A missing label is ABSENT."""

    features: torch.Tensor
    folds: torch.Tensor
    given: torch.Tensor
    verified: torch.Tensor
    reviewed: torch.Tensor

    @classmethod
    def of(cls, features: torch.Tensor, ids: np.ndarray, labels: Labels) -> "Samples":
        columns = (
            sides.folds(labels.groups[ids], FOLDS, "folds"),
            labels.given[ids],
            labels.verified[ids],
            labels.reviewed[ids],
        )
        return cls(features, *(torch.from_numpy(column).to(features.device, torch.long) for column in columns))

    def best(self) -> torch.Tensor:
        """Return the verified label where there is one, and otherwise the given label."""
        return torch.where(self.verified != ABSENT, self.verified, self.given)


def choose_fitted(ids: np.ndarray, labels: Labels, classes: int, seed: int) -> np.ndarray:
    """Return the sorted ids to fit on: a uniform sample of large data, and verified ones up to half as many again."""
    count = max(_FITTED, _FITTED_FOR_EACH_CLASS * classes)
    shuffled = _shuffle_without_repeats(ids, labels, seed)
    drawn, others = np.split(shuffled, [count])
    anchors = others[labels.without_reviewed().verified[others] != ABSENT]
    return np.sort(np.concatenate([drawn, anchors[: count // 2]]))


def _shuffle_without_repeats(ids: np.ndarray, labels: Labels, seed: int) -> np.ndarray:
    """Copies with the same labels are one piece of evidence, so one of them stands for all."""
    columns = labels.verified[ids], labels.given[ids], sides.lots(labels.groups[ids], seed, "posterior")
    order = np.lexsort(columns)
    is_repeat = np.logical_and.reduce([column[order[1:]] == column[order[:-1]] for column in columns])
    return ids[order[np.insert(~is_repeat, 0, True)]]
