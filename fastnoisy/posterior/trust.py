"""The trust: the power to which T is raised in Bayes' rule.

A trust of 1 is right for a labeller who errs whatever the image shows. People, and search engines, err on the images
that the head finds hard too. There a label is weaker evidence than T says, and the trust is lower.
"""

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import Calibration
from fastnoisy.posterior.confusion import apply_labels, mistakes
from fastnoisy.posterior.folds import Samples
from fastnoisy.shards.format import ABSENT

_FULLY_COUPLED_TRUST = 0.45
"""For a labeller whose mistakes follow the head's exactly. Crowd workers come close to that."""
_CHOICES = (0.3, 1.0, 15)
"""The lowest and the highest trust that is tried, and how many: steps of 0.05."""
_PRIOR_SPREAD = 0.15
"""The standard deviation of the prior around the expected trust, so that a few verified labels move it little."""
_LEAST_LIKELIHOOD = 1e-4
"""A verified label may itself be wrong, and one such must not decide the trust."""


def fit_trust(logits: Beliefs, samples: Samples, calibration: Calibration) -> torch.Tensor:
    """Expect a trust from the coupling, and move it towards the one that best predicts the verified labels."""
    confusion = calibration.confusion
    from_image = calibration.from_image
    by_labeller = mistakes(calibration.posterior, samples.given, len(confusion))
    by_head = mistakes(from_image, from_image.likeliest(), len(confusion))
    expected = 1 - (1 - _FULLY_COUPLED_TRUST) * coupling(by_labeller, by_head)

    choices = torch.linspace(*_CHOICES, device=confusion.device)
    log_prior = -((choices - expected) / _PRIOR_SPREAD).square() / 2
    has_both = (samples.given != ABSENT) & (samples.verified != ABSENT)
    logits = logits.rows(has_both)
    likelihoods = [
        apply_labels(logits, samples.given[has_both], confusion, trust).of(samples.verified[has_both])
        for trust in choices
    ]
    log_likelihood = torch.stack(likelihoods).clamp(min=_LEAST_LIKELIHOOD).log().sum(1)
    return choices[(log_likelihood + log_prior).argmax()]


def coupling(by_labeller: torch.Tensor, by_head: torch.Tensor) -> torch.Tensor:
    """Return how far, from 0 to 1, two matrices of mistakes have the same pattern.

    It is their correlation, times the share of the labeller's pattern that is more than chance. Chance gives counts a
    variance equal to their mean.
    """
    labeller_scatter = _scatter(by_labeller, by_labeller)
    head_scatter = _scatter(by_head, by_head)
    correlation = _scatter(by_labeller, by_head) / (labeller_scatter * head_scatter).clamp(min=1e-12).sqrt()
    beyond_chance = 1 - by_labeller.sum() / labeller_scatter.clamp(min=1e-9)
    return correlation.clamp(0, 1) * beyond_chance.clamp(0, 1)


def _scatter(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the sum of the products of deviations from the mean, over the cells off the diagonal, which is zero."""
    cells = first.numel() - len(first)
    return first.flatten() @ second.flatten() - first.sum() * second.sum() / cells
