"""Which samples the model is fitted on, and the fold of each. A group shares a fold: none vouches for another."""

from collections.abc import Callable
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
_MOST_FITTED = 2_000_000
"""20 for each of 100,000 classes. It bounds the memory of a fit."""
_IDS_AT_A_TIME = 2**20


class Samples(NamedTuple):
    """One row for each sample. A missing label is ABSENT."""

    features: torch.Tensor
    folds: torch.Tensor
    given: torch.Tensor
    verified: torch.Tensor
    reviewed: torch.Tensor
    junk: torch.Tensor
    """1 where a sample is known to be in no class."""

    @classmethod
    def of(cls, features: torch.Tensor, ids: np.ndarray, labels: Labels) -> "Samples":
        columns = (
            sides.folds(labels.groups[ids], FOLDS, "folds"),
            labels.given[ids],
            labels.verified[ids],
            labels.reviewed[ids],
            labels.junk[ids],
        )
        return cls(features, *(torch.from_numpy(column).to(features.device, torch.long) for column in columns))

    def best(self) -> torch.Tensor:
        """Return the verified label where there is one, and otherwise the given label."""
        return torch.where(self.verified != ABSENT, self.verified, self.given)

    def known(self, classes: int) -> torch.Tensor:
        """Return the verified labels, with the number after the last class for known junk."""
        return torch.where(self.junk == 1, classes, self.verified)

    def is_anchor(self) -> torch.Tensor:
        """Return which samples came with a verified label. Reviewed ones were picked, and are no fair sample."""
        return (self.verified != ABSENT) & (self.reviewed == 0)


def most_fitted(classes: int) -> int:
    """Return how many samples are drawn for a fit."""
    return min(max(_FITTED, _FITTED_FOR_EACH_CLASS * classes), _MOST_FITTED)


def choose_fitted(ids: np.ndarray, labels: Labels, classes: int, seed: int) -> np.ndarray:
    """Return the sorted ids to fit on.

    Of large data, they are a uniform sample of those with a label, filled up with unlabelled ones. Verified samples and
    known junk are added, up to half as many again.
    """
    count = most_fitted(classes)
    copies = labels.copies

    def lots(some: np.ndarray) -> np.ndarray:
        return sides.lots(copies[some], seed, "posterior")

    def draw(size: int, is_eligible: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the eligible ids with the lowest lots, in that order. Only a block at a time is in memory."""
        drawn = ids[:0]
        for start in range(0, len(ids), _IDS_AT_A_TIME):
            block = ids[start : start + _IDS_AT_A_TIME]
            block = block[is_eligible(block)]
            if len(drawn) == size:
                block = block[lots(block) <= lots(drawn[-1:])]
            drawn = np.concatenate([drawn, block])
            drawn = _by_lot_without_repeats(drawn, lots(drawn), labels)[:size]
        return drawn

    def is_known_and_left(block: np.ndarray) -> np.ndarray:
        is_known = ((labels.verified[block] != ABSENT) & ~labels.reviewed[block]) | labels.junk[block]
        return is_known & (lots(block) > lots(labelled[-1:]))

    labelled = draw(count, lambda block: ~labels.unlabelled[block])
    if len(labelled) < count:
        added = draw(count - len(labelled), lambda block: labels.unlabelled[block])
    else:
        added = draw(count // 2, is_known_and_left)
    return np.sort(np.concatenate([labelled, added]))


def _by_lot_without_repeats(ids: np.ndarray, lots: np.ndarray, labels: Labels) -> np.ndarray:
    """Copies with the same labels are one piece of evidence, so one of them stands for all."""
    columns = labels.junk[ids], labels.verified[ids], labels.given[ids], lots
    order = np.lexsort(columns)
    is_first = np.ones(len(ids), bool)
    is_first[1:] = np.logical_or.reduce([column[order[1:]] != column[order[:-1]] for column in columns])
    return ids[order[is_first]]
