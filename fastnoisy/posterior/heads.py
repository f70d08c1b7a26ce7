"""Linear heads, one for each fold. A sample is only ever scored by the head that has not seen its fold.

They are linear discriminants with a shrunk covariance: these have a closed form, and wrong labels hardly turn them.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import embedding_bag

from fastnoisy.models.sums import sum_by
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

    def logits_of(self, points: torch.Tensor, fold: int, classes: torch.Tensor) -> torch.Tensor:
        """Return the logits of a few distinct classes for each point, at a cost that does not grow with the others."""
        columns, places = classes.sort()
        row_starts = classes.shape[1] * torch.arange(len(classes) + 1, device=classes.device)
        bias = self.bias[fold].take(columns).flatten()
        shape = len(points), self.bias.shape[1]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the format is in beta
            wanted = torch.sparse_csr_tensor(row_starts, columns.flatten(), bias, shape, check_invariants=False)
        logits = torch.sparse.sampled_addmm(wanted, points, self.weight[fold].T).values().view(classes.shape)
        return torch.empty_like(logits).scatter_(1, places, logits)


def second_moments(points: torch.Tensor, folds: torch.Tensor) -> torch.Tensor:
    """Return, for each fold, the sum of the other folds' outer products. No label changes it, so rounds share it."""
    own = torch.stack([points[folds == fold].T @ points[folds == fold] for fold in range(FOLDS)])
    return _of_other_folds(own, range(FOLDS))


def fit_heads(
    points: torch.Tensor,
    folds: torch.Tensor,
    hidden: int,
    moments: torch.Tensor,
    targets: Targets,
    count: int,
    judged: Sequence[int],
) -> Heads:
    """Fit `count` classes for each `judged` fold, on the other folds. No head sees `hidden`, whose targets weigh 0.

    The weights of the targets move the classes' means. The covariance counts all samples alike, and the heads share it.
    """
    has_target = (targets.weights > 0).float()
    sizes = sum_by(targets.classes, has_target, count)
    sums = _weighted_sums(points, targets.classes, has_target, count)
    between_classes = sums.T @ (sums / sizes.clamp(min=1)[:, None])
    seen = int((folds != hidden).sum())
    degrees_of_freedom = max(seen - int((sizes > 0).sum()), 1)
    covariance = (moments[hidden] - between_classes) / degrees_of_freedom
    precision = torch.linalg.inv(_shrink(covariance, seen))

    def of_other_folds(by_cell: torch.Tensor) -> torch.Tensor:
        return _of_other_folds(by_cell.unflatten(0, (FOLDS, count)), judged)

    cells = folds * count + targets.classes
    weights = of_other_folds(sum_by(cells, targets.weights, FOLDS * count)) + _EMPTY_CLASS
    means = of_other_folds(_weighted_sums(points, cells, targets.weights, FOLDS * count)).div_(weights[:, :, None])
    weight = means @ precision

    # The mean of n samples is off by chance, which adds trace(precision x covariance) / n to every squared distance
    # from it. Without this correction a small class loses its samples to the large ones, and then vanishes.
    squares = of_other_folds(sum_by(cells, targets.weights.square(), FOLDS * count))
    by_chance = (precision * covariance).sum() * squares / weights.square()
    return Heads(weight, (by_chance - means.mul_(weight).sum(2)) / 2)


def _weighted_sums(points: torch.Tensor, cells: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
    """Return the weighted points added up by cell. An embedding bag does that without a copy of the points."""
    ordered, order = cells.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count, device=cells.device))
    return embedding_bag(order, points, starts, mode="sum", per_sample_weights=weights[order])


def _of_other_folds(by_fold: torch.Tensor, judged: Sequence[int]) -> torch.Tensor:
    """Add up the others. Taking a fold from the total would leave rounding errors where the others have nothing."""
    others = 1 - torch.eye(FOLDS, device=by_fold.device)
    return torch.tensordot(others[list(judged)], by_fold, dims=1)


def _shrink(covariance: torch.Tensor, samples: int) -> torch.Tensor:
    """Replace a share of the covariance by a sphere of the same variance: the fewer the samples, the greater."""
    width = len(covariance)
    share = max(_SHRINKAGE, width / (width + samples))
    shrunk = (1 - share) * covariance
    shrunk.diagonal().add_(share * covariance.trace().clamp(min=_LEAST_VARIANCE) / width)
    return shrunk
