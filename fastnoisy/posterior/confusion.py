"""The confusion matrix T[true, given]: how likely an image of each class is to get each label."""

from dataclasses import replace
from typing import NamedTuple

import torch

from fastnoisy.models.confusion import Confusion
from fastnoisy.models.sums import sum_by
from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.shards.format import ABSENT

_PRIOR_LABELS = 10.0
"""Imagined labels in each row of T, wrong at the overall rate, so that a small class's rate stays near that."""
_DISCOUNT = 0.5
"""Taken from each count of mistakes and spread evenly, as in a language model. With many classes most counts are one
sample's own, which would otherwise be the evidence for its own mistake."""
_LOOK_ALIKE_SHARE = 0.5
"""Likelihood cannot tell a labeller's confusion of two look-alike classes from the head's, and would give all of it to
the head. So at full coupling, this share of the wrong labels is dealt out as the head's confusions are."""
_ROWS_AT_A_TIME = 16_384
"""A look-up in T takes several times the memory of its result."""


class Labeller(NamedTuple):
    """P(given | true)."""

    confusion: Confusion
    on_junk: torch.Tensor
    """P(given | junk). A label says nothing about junk, so this is each label's share of all labels."""

    def log_likelihood(self, candidates: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Return log P(given | candidate), which is 0 for a sample with no given label. The last candidate is junk."""
        given = given[:, None]
        likelihood = self.on_junk[given].repeat(1, candidates.shape[1])
        for start in range(0, len(given), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            likelihood[rows, :-1] = self.confusion.at(candidates[rows, :-1], given[rows].clamp(min=0))
        return likelihood.log_().mul_(given != ABSENT)

    def posterior(self, logits: Beliefs, given: torch.Tensor, trust: torch.Tensor | float = 1) -> Beliefs:
        """Bayes' rule: return probabilities proportional to exp(logits) P(given | true) ^ trust."""
        return logits.with_values(logits.values + trust * self.log_likelihood(logits.classes, given)).softmax()


def first_labeller(given: torch.Tensor, classes: int, noise_rate: float) -> Labeller:
    counts = sum_by(given.clamp(min=0), (given != ABSENT).float(), classes) + 1
    return Labeller(Confusion.symmetric(classes, noise_rate, given.device), counts / counts.sum())


def mistakes(beliefs: Beliefs, labels: torch.Tensor, classes: int) -> Confusion:
    """Return the expected counts by [class, label], with zeros where the two agree."""
    return beliefs.without_junk().joint(labels, classes).without_diagonal()


def estimate_confusion(
    posterior: Beliefs, from_image: Beliefs, given: torch.Tensor, classes: int, coupling: float
) -> Confusion:
    """Return T from the posterior's expected counts, smoothed."""
    counts = posterior.without_junk().joint(given, classes)
    wrong = counts.wrong().sum()
    smoothed = _discounted(counts)
    if coupling:
        share = _LOOK_ALIKE_SHARE * coupling
        look_alikes = mistakes(from_image, given, classes)
        look_alikes = look_alikes.scaled(share * wrong / look_alikes.wrong().sum().clamp(min=1e-9))
        smoothed = smoothed.scaled(1 - share) + look_alikes

    rate = (wrong + 1) / (wrong + counts.diagonal.sum() + 2)  # Laplace's rule, so that no mistake is impossible
    diagonal = counts.diagonal + _PRIOR_LABELS * (1 - rate)
    floor = smoothed.floor + _PRIOR_LABELS * rate / (classes - 1)
    return replace(smoothed, diagonal=diagonal, floor=floor).normalised()


def _discounted(counts: Confusion) -> Confusion:
    """Take the discount from each cell, and share it among the rows' floors by their sizes."""
    is_kept = counts.excess > _DISCOUNT
    excess = counts.excess[is_kept] - _DISCOUNT
    wrong = counts.wrong()
    sizes = counts.diagonal + wrong
    taken = (wrong.sum() - excess.sum()).clamp(min=0)
    floor = taken * sizes / sizes.sum().clamp(min=1e-9) / (counts.classes - 1)
    return Confusion(counts.diagonal, floor, counts.cells[is_kept], excess)
