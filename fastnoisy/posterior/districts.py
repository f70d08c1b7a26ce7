"""An index for neighbours in large data. A sample is compared only with the voters around its nearest centre."""

from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from fastnoisy.models.sums import sum_by
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.posterior.space import spread_evenly

DISTRICTS = 100
MOST_CLASSES = DISTRICTS // 3
"""Each class needs several districts. With one for each of CIFAR-100's, the average precision fell by 0.012."""
_VOTERS = 400
"""Around each centre. Five times a district's share of the voters reaches well beyond its borders."""
_ITERATIONS = 8
"""Of k-means. The centres need only lie where the samples do."""


class Districts(NamedTuple):
    centres: torch.Tensor
    voters: list[torch.Tensor]
    """For each fold and then each district, the voters of the other folds that are nearest to its centre."""

    def searches(self, directions: torch.Tensor, folds: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the samples of each fold and district that has any, with their voters."""
        places = folds * len(self.centres) + _nearest(directions, self.centres)
        samples = places.argsort(stable=True).split(places.bincount(minlength=len(self.voters)).tolist())
        return [(own, voters) for own, voters in zip(samples, self.voters, strict=True) if len(own)]


def draw_districts(directions: torch.Tensor, folds: torch.Tensor) -> Districts:
    """Run spherical k-means on the voters. It sees no label, so all folds share the centres."""
    centres = directions[spread_evenly(len(directions), DISTRICTS, directions.device)]
    for _ in range(_ITERATIONS):
        centres = normalize(sum_by(_nearest(directions, centres), directions, len(centres)))
    voters: list[torch.Tensor] = []
    for fold in range(FOLDS):
        others = (folds != fold).nonzero()[:, 0]
        voters += others[(centres @ directions[others].T).topk(min(_VOTERS, len(others))).indices].unbind()
    return Districts(centres, voters)


def _nearest(directions: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return (directions @ centres.T).argmax(1)
