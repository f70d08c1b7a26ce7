"""A sample's nearest neighbours in other folds, and their vote. They follow shapes that a linear head cannot."""

from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from fastnoisy.models.sums import sum_by
from fastnoisy.posterior.districts import Districts, draw_districts
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.posterior.largest import largest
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
_ROWS_AT_A_TIME = 800
"""Their cosines with the voters take under 32 MiB, from which glibc asks the system for fresh pages each time."""


class Neighbours(NamedTuple):
    """Both tensors are (sample, neighbour)."""

    rows: torch.Tensor
    """Of the fitted samples."""
    weights: torch.Tensor
    """A sample's sum to 1, or to 0 if no other fold has a sample."""

    def of(self, chosen: torch.Tensor) -> "Neighbours":
        return Neighbours(self.rows.index_select(0, chosen), self.weights.index_select(0, chosen))

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return (values[self.rows] * self.weights).sum(1)

    def votes(self, targets: Targets, candidates: torch.Tensor, count: int) -> torch.Tensor:
        """Return each candidate's share of the neighbours' targets. There are `count` classes."""
        weights = normalize(self.weights * targets.weights.take(self.rows), p=1)
        classes = targets.classes.take(self.rows)
        if count > candidates.shape[1] * _NEIGHBOURS:  # comparing each pair is then less work than a tally of all
            is_for = classes.int()[:, :, None] == candidates.int()[:, None]
            return (weights[:, None] @ is_for.to(weights))[:, 0]
        samples = len(self.rows)
        cells = count * torch.arange(samples, device=weights.device)[:, None] + classes
        return sum_by(cells.flatten(), weights.flatten(), samples * count).view(samples, count).gather(1, candidates)


class Voters(NamedTuple):
    """The fitted samples that can be neighbours."""

    rows: torch.Tensor
    folds: torch.Tensor
    directions: torch.Tensor
    scale: torch.Tensor
    districts: Districts | None
    """Without them, each sample is compared with every voter of the other folds."""

    def nearest(self, points: torch.Tensor, folds: torch.Tensor) -> Neighbours:
        found = Neighbours(folds.new_zeros(len(points), _NEIGHBOURS), points.new_zeros(len(points), _NEIGHBOURS))
        directions = _directions(points, self.scale)
        for samples, voters in self._searches(directions, folds):
            count = min(_NEIGHBOURS, len(voters))
            theirs = self.directions.index_select(0, voters)
            for rows in samples.split(_ROWS_AT_A_TIME):
                cosines, places = largest(directions.index_select(0, rows) @ theirs.T, count)
                found.rows[rows, :count] = self.rows[voters].take(places)
                found.weights[rows, :count] = (_SHARPNESS * cosines).softmax(1)
        return found

    def _searches(self, directions: torch.Tensor, folds: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return sets of samples, each with the voters that it is compared with."""
        if self.districts is not None:
            return self.districts.searches(directions, folds)
        return [((folds == fold).nonzero()[:, 0], (self.folds != fold).nonzero()[:, 0]) for fold in range(FOLDS)]


def choose_voters(space: Space, points: torch.Tensor, folds: torch.Tensor, *, by_district: bool = False) -> Voters:
    rows = spread_evenly(len(points), _MOST_VOTERS, points.device)
    scale = space.variances[:_AXES].clamp(min=_LEAST_VARIANCE) ** -_WHITENING
    directions = _directions(points[rows], scale)
    districts = draw_districts(directions, folds[rows]) if by_district else None
    return Voters(rows, folds[rows], directions, scale, districts)


def _directions(points: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    directions = points[:, :_AXES] * scale
    return normalize(directions, out=directions)
