"""The space that heads and neighbours work in: centred features of length 1, on their principal axes."""

from typing import NamedTuple

import torch
from torch.nn.functional import normalize

_WIDEST = 512
"""Axes that are kept. Later ones carry little, and the cost of a head grows with the square of their number."""
_MOST_SAMPLES = 10_000
"""Enough to find the axes."""
_ROWS_AT_A_TIME = 2048
"""So that features in half precision are never converted whole."""


class Space(NamedTuple):
    centre: torch.Tensor
    axes: torch.Tensor
    """(feature, axis), the axis of the greatest variance first."""
    variances: torch.Tensor

    def points(self, features: torch.Tensor) -> torch.Tensor:
        points = self.axes.new_empty(len(features), self.axes.shape[1])
        for block, out in zip(features.split(_ROWS_AT_A_TIME), points.split(_ROWS_AT_A_TIME), strict=True):
            torch.mm(normalize(block.float() - self.centre), self.axes, out=out)
        return points


def spread_evenly(count: int, most: int, device: torch.device) -> torch.Tensor:
    """Return up to `most` of the numbers below `count`, evenly spaced."""
    kept = min(count, most)
    return torch.arange(kept, device=device) * count // kept


def fit_space(features: torch.Tensor) -> Space:
    """Principal component analysis. It sees no label, so it needs no folds."""
    sample = features[spread_evenly(len(features), _MOST_SAMPLES, features.device)].float()
    centre = sample.mean(0)
    unit = normalize(sample - centre)
    basis = _main_subspace(unit)
    reduced = unit @ basis
    variances, rotation = torch.linalg.eigh((reduced.T @ reduced).cpu().double() / len(reduced))
    return Space(centre, basis @ rotation.flip(1).to(basis), variances.flip(0).clamp(min=0).to(basis))


def _main_subspace(rows: torch.Tensor) -> torch.Tensor:
    """Return an orthonormal basis, of `_WIDEST` columns at most, for the directions in which the rows vary most.

    This is the randomised range finder, which is several times cheaper than decomposing a wide covariance.
    """
    width = rows.shape[1]
    if width <= _WIDEST:
        return torch.eye(width, device=rows.device)
    random = torch.randn(width, _WIDEST, generator=torch.Generator().manual_seed(0)).to(rows.device)
    return torch.linalg.qr(rows.T @ (rows @ random)).Q
