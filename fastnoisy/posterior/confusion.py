"""The confusion matrix T[true, given]: how likely an image of each class is to get each label."""

from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import Beliefs, sum_by
from fastnoisy.shards.format import ABSENT

_PRIOR_LABELS = 10.0
"""Imagined labels in each row of T, wrong at the overall rate, so that a small class's rate stays near that."""
_DISCOUNT = 0.5
"""Taken from each count of mistakes and spread evenly, as in a language model. With many classes most counts are one
sample's own, which would otherwise be the evidence for its own mistake."""
_LOOK_ALIKE_SHARE = 0.5
"""Likelihood cannot tell a labeller's confusion of two look-alike classes from the head's, and would give all of it to
the head. So at full coupling, this share of the wrong labels is dealt out as the head's confusions are."""


class Labeller(NamedTuple):
    """P(given | true)."""

    confusion: torch.Tensor
    on_junk: torch.Tensor
    """P(given | junk). A label says nothing about junk, so this is each label's share of all labels."""

    def log_likelihood(self, candidates: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """Return log P(given | candidate), which is 0 for a sample with no given label. The last candidate is junk."""
        given = given[:, None]
        likelihood = torch.cat([self.confusion[candidates[:, :-1], given], self.on_junk[given]], 1)
        return likelihood.log() * (given != ABSENT)

    def posterior(self, logits: Beliefs, given: torch.Tensor, trust: torch.Tensor | float = 1) -> Beliefs:
        """Bayes' rule: return probabilities proportional to exp(logits) P(given | true) ^ trust."""
        return logits.with_values(logits.values + trust * self.log_likelihood(logits.classes, given)).softmax()


def first_labeller(given: torch.Tensor, classes: int, noise_rate: float) -> Labeller:
    confusion = torch.full((classes, classes), noise_rate / (classes - 1), device=given.device)
    counts = sum_by(given.clamp(min=0), (given != ABSENT).float(), classes) + 1
    return Labeller(confusion.fill_diagonal_(1 - noise_rate), counts / counts.sum())


def mistakes(beliefs: Beliefs, labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Return the expected counts by [class, label], with zeros where the two agree."""
    return beliefs.without_junk().joint(labels, classes).fill_diagonal_(0)


def estimate_confusion(
    posterior: Beliefs, from_image: Beliefs, given: torch.Tensor, classes: int, coupling: float
) -> torch.Tensor:
    """Return T from the posterior's expected counts, smoothed. It works in place: at 10,000 classes, T is 400 MB."""
    counts = posterior.without_junk().joint(given, classes)
    right = counts.diagonal().clone()
    counts.fill_diagonal_(0)
    wrong = counts.sum()

    sizes = right + counts.sum(1)
    counts.sub_(_DISCOUNT).clamp_(min=0)
    discounted = (wrong - counts.sum()).clamp(min=0)
    counts += (discounted * sizes / sizes.sum().clamp(min=1e-9) / (classes - 1))[:, None]

    if coupling:
        look_alikes = mistakes(from_image, given, classes)
        look_alikes *= wrong / look_alikes.sum().clamp(min=1e-9)
        counts.lerp_(look_alikes, _LOOK_ALIKE_SHARE * coupling)

    rate = (wrong + 1) / (wrong + right.sum() + 2)  # Laplace's rule, so that no mistake is impossible
    counts += _PRIOR_LABELS * rate / (classes - 1)
    counts.diagonal().copy_(right + _PRIOR_LABELS * (1 - rate))
    return counts.div_(counts.sum(1, keepdim=True))
