"""The confusion matrix T[true, given]: how likely an image of each class is to get each label."""

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.shards.format import ABSENT

_FIRST_NOISE_RATE = 0.2
"""Where EM starts. Any rate that favours the diagonal ties each of the heads' classes to its own label."""
_PSEUDO_COUNT = 3.0
"""Imagined labels in each row of T, wrong at the overall rate, so that no mistake is impossible."""
_LOOK_ALIKE_SHARE = 0.5
"""Likelihood cannot tell a labeller's confusion of two look-alike classes from the head's, and would give all of it to
the head. So this share of the wrong labels is dealt out as the head's confusions are."""


def apply_labels(logits: Beliefs, given: torch.Tensor, confusion: torch.Tensor, trust: torch.Tensor | float) -> Beliefs:
    """Bayes' rule: return probabilities proportional to exp(logits) T[true, given] ^ trust."""
    evidence = confusion[logits.classes, given[:, None]].log() * (given != ABSENT)[:, None]
    return logits.with_values(logits.values + trust * evidence).softmax()


def first_confusion(classes: int, device: torch.device) -> torch.Tensor:
    confusion = torch.full((classes, classes), _FIRST_NOISE_RATE / (classes - 1), device=device)
    return confusion.fill_diagonal_(1 - _FIRST_NOISE_RATE)


def mistakes(beliefs: Beliefs, labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Return the expected counts by [class, label], with zeros where the two agree."""
    return beliefs.joint(labels, classes).fill_diagonal_(0)


def estimate_confusion(posterior: Beliefs, from_image: Beliefs, given: torch.Tensor, classes: int) -> torch.Tensor:
    """Return T from the posterior's expected counts, smoothed. It works in place: at 10,000 classes, T is 400 MB."""
    counts = posterior.joint(given, classes)
    right = counts.diagonal().clone()
    counts.fill_diagonal_(0)

    look_alikes = mistakes(from_image, given, classes)
    look_alikes *= counts.sum() / look_alikes.sum().clamp(min=1e-9)
    counts.lerp_(look_alikes, _LOOK_ALIKE_SHARE)

    # Laplace's rule: one more right label and one more wrong one than were counted.
    wrong = counts.sum()
    counts += _PSEUDO_COUNT * (wrong + 1) / (wrong + right.sum() + 2) / (classes - 1)
    counts.diagonal().copy_(right + 1)
    return counts.div_(counts.sum(1, keepdim=True))
