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
from fastnoisy.posterior.largest import largest
from fastnoisy.posterior.neighbours import Neighbours
from fastnoisy.posterior.targets import Targets
from fastnoisy.shards.format import ABSENT

CANDIDATES = 32
"""The classes that are kept for each sample, so that memory does not grow with samples x classes."""
EXPERTS_OF_A_VIEW = 2
"""Its head, and its neighbours."""
_MOST_LOGITS = 8_000_000
"""Logits of one view at a time: just under 32 MiB, from which glibc asks the system for fresh pages each time."""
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

    def rows(self, chosen: slice) -> "Evidence":
        return Evidence(self.classes[chosen], self.scores[chosen])


class Experts(NamedTuple):
    heads: list[Heads]
    """For each view."""
    targets: list[Targets]
    """For each fold, what the fitted samples vote for as its neighbours."""
    shares: torch.Tensor
    """Each view's say in choosing the candidates."""

    def evidence(self, views: Sequence[Placed], samples: Samples, shortlist: torch.Tensor | None = None) -> Evidence:
        """Score each sample's candidates. They are its row of `shortlist`, or else are sought among all classes."""
        states = self.heads[0].bias.shape[1]
        shape = len(samples.folds), min(states, CANDIDATES + 1)
        classes = samples.folds.new_empty(shape) if shortlist is None else shortlist
        scores = views[0].points.new_empty(*shape, EXPERTS_OF_A_VIEW * len(views))
        rows_at_a_time = _MOST_LOGITS // (states if shortlist is None else shape[1] ** 2)
        for fold in range(FOLDS):
            for rows in (samples.folds == fold).nonzero()[:, 0].split(rows_at_a_time):
                if not len(rows):
                    continue
                points = [view.points.index_select(0, rows) for view in views]
                if shortlist is None:
                    candidates, logits = self._search(points, fold, samples.given[rows], samples.verified[rows])
                    classes[rows] = candidates
                else:
                    candidates = shortlist[rows]
                    pairs = zip(self.heads, points, strict=True)
                    logits = [heads.logits_of(own, fold, candidates) for heads, own in pairs]
                columns = []
                for view, own in zip(views, logits, strict=True):
                    votes = view.neighbours.of(rows).votes(self.targets[fold], candidates, states)
                    columns += [own, (votes + _LEAST_VOTE).log()]
                scores[rows] = torch.stack(columns, 2)
        return Evidence(classes, scores)

    def _search(
        self, points: list[torch.Tensor], fold: int, given: torch.Tensor, verified: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the candidates, and each view's logits of them."""
        logits = [heads.logits(own, fold) for heads, own in zip(self.heads, points, strict=True)]
        candidates = choose_candidates(self._merge(logits)[:, :-1], given, verified)
        return candidates, [own.gather(1, candidates) for own in logits]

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
    values, best = largest(logits, CANDIDATES - 1)
    own = torch.stack([given, verified.masked_fill(verified == given, ABSENT)], 1)
    is_repeat = (best == given[:, None]) | (best == verified[:, None])
    own_values = torch.where(own != ABSENT, torch.inf, -torch.inf).to(values)
    ranking = torch.cat([own_values, values.masked_fill(is_repeat, -torch.inf)], 1)
    likeliest = torch.cat([own, best], 1).gather(1, ranking.topk(CANDIDATES - 1).indices)

    # Any other class will do, if its choice has nothing to do with its score: the first free one, counting down from
    # a class that the candidates pick as if at random.
    start = -1 - likeliest.sum(1, keepdim=True)
    steps = ((start - likeliest) % classes).clamp(max=CANDIDATES)
    is_taken = steps.new_zeros(samples, CANDIDATES + 1).scatter_(1, steps, 1)
    stand_in = (start - is_taken.argmin(1, keepdim=True)) % classes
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
