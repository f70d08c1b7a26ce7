"""Linear heads, one for each fold. A sample is only ever scored by the head that has not seen its fold.

They are linear discriminants with a shrunk covariance: these have a closed form, and wrong labels hardly turn them.
"""

from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import sum_by
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.posterior.targets import Targets

_SHRINKAGE = 0.15
"""The least share of a covariance that is replaced by a sphere, since its smallest directions are mostly chance."""
_LEAST_VARIANCE = 1e-2
"""Of a point's squared length, which is 1. It keeps a covariance invertible when each class's samples are all alike."""
_EMPTY_CLASS = 1e-6
"""Added to a class's weight, so that an empty class has its mean at the centre."""


class Heads(NamedTuple):
    weight: torch.Tensor
    """(fold, class, axis)."""
    bias: torch.Tensor
    """(fold, class)."""

    def logits(self, points: torch.Tensor, fold: int) -> torch.Tensor:
        return torch.addmm(self.bias[fold], points, self.weight[fold].T)


def second_moments(points: torch.Tensor, folds: torch.Tensor) -> torch.Tensor:
    """Return, for each fold, the sum of the other folds' outer products. No label changes it, so rounds share it."""
    own = torch.stack([points[folds == fold].T @ points[folds == fold] for fold in range(FOLDS)])
    return _of_other_folds(own)


def fit_heads(
    points: torch.Tensor, folds: torch.Tensor, hidden: int, moments: torch.Tensor, targets: Targets, count: int
) -> Heads:
    """Fit `count` classes for each fold, on the other folds. No head sees the `hidden` one, whose targets weigh 0.

    The weights of the targets move the classes' means. The covariance counts all samples alike, and the heads share it.
    """
    sizes, sums = _class_sums(points, folds, Targets(targets.classes, (targets.weights > 0).float()), count)
    between_classes = sums[hidden].T @ (sums[hidden] / sizes[hidden].clamp(min=1)[:, None])
    seen = int((folds != hidden).sum())
    degrees_of_freedom = max(seen - int((sizes[hidden] > 0).sum()), 1)
    covariance = (moments[hidden] - between_classes) / degrees_of_freedom
    precision = torch.linalg.inv(_shrink(covariance, seen))

    weights, sums = _class_sums(points, folds, targets, count)
    weights += _EMPTY_CLASS
    means = sums / weights[:, :, None]
    weight = means @ precision

    # The mean of n samples is off by chance, which adds trace(precision x covariance) / n to every squared distance
    # from it. Without this correction a small class loses its samples to the large ones, and then vanishes.
    squares = sum_by(folds * count + targets.classes, targets.weights.square(), FOLDS * count).view(FOLDS, count)
    by_chance = (precision * covariance).sum() * _of_other_folds(squares) / weights.square()
    return Heads(weight, (by_chance - (weight * means).sum(2)) / 2)


def _class_sums(
    points: torch.Tensor, folds: torch.Tensor, targets: Targets, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights (fold, class) and the weighted points (fold, class, axis), added up over the other folds."""
    cells = folds * count + targets.classes
    weights = sum_by(cells, targets.weights, FOLDS * count).view(FOLDS, count)
    sums = sum_by(cells, points * targets.weights[:, None], FOLDS * count).view(FOLDS, count, -1)
    return _of_other_folds(weights), _of_other_folds(sums)


def _of_other_folds(by_fold: torch.Tensor) -> torch.Tensor:
    """Add up the others. Taking a fold from the total would leave rounding errors where the others have nothing."""
    others = 1 - torch.eye(FOLDS, device=by_fold.device)
    return torch.tensordot(others, by_fold, dims=1)


def _shrink(covariance: torch.Tensor, samples: int) -> torch.Tensor:
    """Replace a share of the covariance by a sphere of the same variance: the fewer the samples, the greater."""
    width = len(covariance)
    share = max(_SHRINKAGE, width / (width + samples))
    shrunk = (1 - share) * covariance
    shrunk.diagonal().add_(share * covariance.trace().clamp(min=_LEAST_VARIANCE) / width)
    return shrunk
