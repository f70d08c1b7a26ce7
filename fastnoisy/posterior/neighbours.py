"""A sample's nearest neighbours in other folds, and their vote. They follow shapes that a linear head cannot."""

from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from fastnoisy.posterior.beliefs import sum_by
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.posterior.space import Space, spread_evenly
from fastnoisy.posterior.targets import Targets

_NEIGHBOURS = 30
"""Enough that a few wrong targets do not carry the vote."""
_MOST_VOTERS = 10_000
"""Neighbours are sought among this many samples, so that the cost is linear in the samples that are judged."""
_AXES = 128
"""Distances are measured on the first principal axes. More cost time, and find no better neighbours."""
_WHITENING = 0.25
"""Each axis is divided by its variance to this power. 0 lets a few axes decide, and 0.5 lets the noisy ones."""
_LEAST_VARIANCE = 1e-6
"""So that an axis with nothing on it is not blown up."""
_SHARPNESS = 10.0
"""A neighbour whose cosine is greater by 0.1 counts e times as much."""
_ROWS_AT_A_TIME = 2000
"""Their cosines with the voters take 80 MB."""


class Neighbours(NamedTuple):
    """Both tensors are (sample, neighbour)."""

    rows: torch.Tensor
    """Of the fitted samples."""
    weights: torch.Tensor
    """A sample's sum to 1, or to 0 if no other fold has a sample."""

    def of(self, chosen: torch.Tensor) -> "Neighbours":
        return Neighbours(self.rows[chosen], self.weights[chosen])

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return (values[self.rows] * self.weights).sum(1)

    def votes(self, targets: Targets, count: int) -> torch.Tensor:
        """Return each class's share of the neighbours' targets, as (sample, class)."""
        samples = len(self.rows)
        weights = normalize(self.weights * targets.weights[self.rows], p=1)
        cells = count * torch.arange(samples, device=weights.device)[:, None] + targets.classes[self.rows]
        return sum_by(cells.flatten(), weights.flatten(), samples * count).view(samples, count)


class Voters(NamedTuple):
    """The fitted samples that can be neighbours."""

    rows: torch.Tensor
    folds: torch.Tensor
    directions: torch.Tensor
    scale: torch.Tensor

    def nearest(self, points: torch.Tensor, folds: torch.Tensor) -> Neighbours:
        directions = _directions(points, self.scale)
        found = Neighbours(folds.new_zeros(len(points), _NEIGHBOURS), points.new_zeros(len(points), _NEIGHBOURS))
        for fold in range(FOLDS):
            is_other = self.folds != fold
            voters = self.directions[is_other]
            count = min(_NEIGHBOURS, len(voters))
            for rows in (folds == fold).nonzero()[:, 0].split(_ROWS_AT_A_TIME):
                cosines, places = (directions[rows] @ voters.T).topk(count)
                found.rows[rows, :count] = self.rows[is_other][places]
                found.weights[rows, :count] = (_SHARPNESS * cosines).softmax(1)
        return found


def choose_voters(space: Space, points: torch.Tensor, folds: torch.Tensor) -> Voters:
    rows = spread_evenly(len(points), _MOST_VOTERS, points.device)
    scale = space.variances[:_AXES].clamp(min=_LEAST_VARIANCE) ** -_WHITENING
    return Voters(rows, folds[rows], _directions(points[rows], scale), scale)


def _directions(points: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return normalize(points[:, :_AXES] * scale)
