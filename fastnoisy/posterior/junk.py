"""The first suspects of being junk, which is in none of the classes. Nobody need have marked any.

A label on junk has nothing to do with the image. So junk is suspected where the images around predict their labels
hardly better than chance. Rounds of self-training then learn it as one more class.
"""

import torch

from fastnoisy.posterior.folds import FOLDS, Samples
from fastnoisy.posterior.neighbours import Neighbours
from fastnoisy.posterior.targets import Targets
from fastnoisy.shards.format import ABSENT

_UNEXPLAINED = 0.3
"""A neighbourhood is suspect if its labels are predicted less than this share as well as labels are on average."""


def suspect_junk(explained: torch.Tensor, neighbours: Neighbours, samples: Samples) -> list[torch.Tensor]:
    """Return which samples each chain suspects, without the labels of its hidden fold."""
    suspects = []
    for hidden in range(FOLDS):
        has_label = (samples.given != ABSENT) & (samples.folds != hidden)
        usual = (explained * has_label).sum() / has_label.sum().clamp(min=1)
        around = _smooth(explained * has_label, neighbours) / _smooth(has_label.float(), neighbours)
        is_unexplained = (around < _UNEXPLAINED * usual) & (explained < usual)
        suspects.append(is_unexplained & has_label & (samples.verified == ABSENT))
    return suspects


def with_junk(chains: list[Targets], is_junk: list[torch.Tensor], classes: int) -> list[Targets]:
    """Return each chain's targets, with junk in the place of the class where the chain says so."""
    return [
        Targets(targets.classes.masked_fill(own, classes), targets.weights)
        for targets, own in zip(chains, is_junk, strict=True)
    ]


def _smooth(values: torch.Tensor, neighbours: Neighbours) -> torch.Tensor:
    """Add up the means over the neighbours and over theirs. One label says little, so this takes many."""
    near = neighbours.mean(values)
    return near + neighbours.mean(near)
