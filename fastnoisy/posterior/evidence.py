"""What the images say: out-of-fold scores from two experts for each view, its head and its neighbours.

A view is one set of features of the samples, such as a teacher's or a student's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import FOLDS, Samples
from fastnoisy.posterior.heads import Heads
from fastnoisy.posterior.neighbours import Neighbours
from fastnoisy.posterior.targets import Targets
from fastnoisy.shards.format import ABSENT

CANDIDATES = 32
"""The classes that are kept for each sample, so that memory does not grow with samples x classes."""
EXPERTS_OF_A_VIEW = 2
"""Its head, and its neighbours."""
_MOST_LOGITS = 10_000_000
"""Logits of one view at a time: 40 MB."""
_LEAST_VOTE = 0.02
"""Added to each share of a vote: a class that no neighbour has is unlikely, but not impossible."""


class Placed(NamedTuple):
    """Samples in the space of one view."""

    points: torch.Tensor
    neighbours: Neighbours


class Evidence(NamedTuple):
    classes: torch.Tensor
    """(sample, candidate). The last candidate is junk."""
    scores: torch.Tensor
    """(sample, candidate, expert): logits on each expert's own scale."""


class Experts(NamedTuple):
    heads: list[Heads]
    """For each view."""
    targets: list[Targets]
    """For each fold, what the fitted samples vote for as its neighbours."""
    shares: torch.Tensor
    """Each view's say in choosing the candidates."""

    def evidence(self, views: Sequence[Placed], samples: Samples) -> Evidence:
        states = self.heads[0].bias.shape[1]
        shape = len(samples.folds), min(states, CANDIDATES + 1)
        evidence = Evidence(
            samples.folds.new_empty(shape), views[0].points.new_empty(*shape, EXPERTS_OF_A_VIEW * len(views))
        )
        for fold in range(FOLDS):
            for rows in (samples.folds == fold).nonzero()[:, 0].split(_MOST_LOGITS // states):
                if not len(rows):
                    continue
                logits = [heads.logits(view.points[rows], fold) for heads, view in zip(self.heads, views, strict=True)]
                candidates = choose_candidates(self._merge(logits)[:, :-1], samples.given[rows], samples.verified[rows])
                scores = []
                for view, own in zip(views, logits, strict=True):
                    votes = view.neighbours.of(rows).votes(self.targets[fold], states).gather(1, candidates)
                    scores += [own.gather(1, candidates), (votes + _LEAST_VOTE).log()]
                evidence.classes[rows] = candidates
                evidence.scores[rows] = torch.stack(scores, 2)
        return evidence

    def _merge(self, logits: list[torch.Tensor]) -> torch.Tensor:
        """Return one ranking of the classes for each sample, from views whose logits differ in scale."""
        if len(logits) == 1:
            return logits[0]
        standard = torch.stack([torch.layer_norm(own, own.shape[1:]) for own in logits])
        return torch.tensordot(self.shares, standard, dims=1)


def choose_candidates(logits: torch.Tensor, given: torch.Tensor, verified: torch.Tensor) -> torch.Tensor:
    """Return each sample's likeliest classes, with its own labels among them; a stand-in for the rest; and junk."""
    samples, classes = logits.shape
    if classes <= CANDIDATES:
        return torch.arange(classes + 1, device=logits.device).expand(samples, -1)
    ranking = logits.clone()
    for labels in (given, verified):
        rows = (labels != ABSENT).nonzero()[:, 0]
        ranking[rows, labels[rows]] = torch.inf
    likeliest = ranking.topk(CANDIDATES - 1).indices

    # Any other class will do, if its choice has nothing to do with its score: the last in a rotated order.
    rotated = (torch.arange(classes, device=logits.device) + likeliest.sum(1, keepdim=True)) % classes
    stand_in = rotated.scatter_(1, likeliest, -1).argmax(1, keepdim=True)
    return torch.cat([likeliest, stand_in, given.new_full((samples, 1), classes)], 1)


def with_other_classes(logits: Beliefs, classes: int) -> Beliefs:
    """Let the stand-in count for all classes that are no candidates, as in a sampled softmax.

    A likelihood needs this. A sample's label is always a candidate, so flat scores would seem to predict it.
    """
    if classes <= CANDIDATES:
        return logits
    values = logits.values.clone()
    values[:, -2] += math.log(classes - CANDIDATES + 1)
    return logits.with_values(values)
