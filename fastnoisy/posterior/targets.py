"""What the heads and the neighbours learn from: one class for each sample, with a weight.

Targets are hard. A soft posterior keeps a little of every wrong label, and a head fitted to it learns the noise.
"""

from typing import NamedTuple

import torch

from fastnoisy.models.sums import sum_by
from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import Samples
from fastnoisy.shards.format import ABSENT

_FIRST_WORTH_OF_GIVEN = 5.0
"""In the first round, all given labels of a class together count as this many verified ones."""
_ANCHOR_WEIGHT = 3.0
"""In later rounds, a verified label counts as this many that the model is sure of."""


class Targets(NamedTuple):
    classes: torch.Tensor
    """Junk is the number after the last class."""
    weights: torch.Tensor
    """0 where a sample has no target."""

    def only(self, kept: torch.Tensor) -> "Targets":
        return Targets(self.classes, self.weights * kept)

    def sizes(self, count: int) -> torch.Tensor:
        """Return how many samples have each class as their target."""
        return sum_by(self.classes, (self.weights > 0).float(), count)


def first_targets(samples: Samples, classes: int) -> Targets:
    """Start from the verified labels where a class has enough, and otherwise from the given labels.

    Given labels would tie a class to the images that mostly carry its name, which may be those of another class.
    """
    labels = torch.where(samples.junk == 1, classes, samples.best())
    has_label = labels != ABSENT
    given_weight = (_FIRST_WORTH_OF_GIVEN * classes / has_label.sum()).clamp(max=1)
    return Targets(labels.clamp(min=0), torch.where(samples.is_anchor(), 1, given_weight) * has_label)


def next_targets(posterior: Beliefs, samples: Samples, classes: int) -> Targets:
    """Take each sample's likeliest class, with a weight that falls quickly with the doubt about it.

    Weights have a mean of 1 in each class. Otherwise a hard class would lose votes, and shrink round by round.
    """
    likeliest = posterior.likeliest()
    weights = torch.where(samples.is_anchor(), _ANCHOR_WEIGHT, posterior.values.amax(1).square())
    mean_weights = sum_by(likeliest, weights, classes + 1) / Targets(likeliest, weights).sizes(classes + 1)
    return Targets(likeliest, weights / mean_weights[likeliest])
