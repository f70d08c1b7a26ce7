"""EM for the likelihood of the labels: it turns the heads' scores into probabilities, and finds T.

The true class is the hidden variable. The E-step is Bayes' rule. The M-step updates T, one gain for all scores (an
inverse temperature), and a shift for each class.
"""

from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.confusion import apply_labels, estimate_confusion, first_confusion
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.heads import Heads
from fastnoisy.shards.format import ABSENT

_EM_STEPS = 15
"""Enough for the gain to settle from a start that is ten times off."""
_ANCHOR_WEIGHT = 3.0
"""How many samples one that was verified at random counts for in T. Its count is exact, and theirs are estimates."""
_FIRST_SPREAD = 2.0
"""The standard deviation of a sample's logits when EM starts: confident, but not saturated."""
_HIGHEST_FIRST_GAIN = 10.0
"""Scores that hardly differ carry nothing, and must not be blown up."""
_GAIN_STEP_LIMITS = (0.5, 1.5)
"""The factors by which one step may change the gain. Newton's method overshoots where the softmax saturates."""


class Scaling(NamedTuple):
    """Logits are scores x gain + the class's shift."""

    gain: torch.Tensor
    shift: torch.Tensor

    def logits(self, scores: Beliefs) -> Beliefs:
        return scores.with_values(scores.values * self.gain + self.shift[scores.classes])

    def heads(self, heads: Heads) -> Heads:
        return Heads(heads.weight * self.gain, heads.bias * self.gain + self.shift)


class Calibration(NamedTuple):
    scaling: Scaling
    confusion: torch.Tensor
    from_image: Beliefs
    """P(true | image) in the last E-step."""
    posterior: Beliefs
    """P(true | image, labels) in the last E-step."""


def calibrate(scores: Beliefs, samples: Samples, classes: int) -> Calibration:
    """Run EM on out-of-fold scores.

    Reviewed samples were picked for what their features and given labels showed. EM is unbiased under that as long as
    they count once, like the samples that were not picked. So only the other verified samples anchor T.
    """
    is_anchor = (samples.verified != ABSENT) & (samples.reviewed == 0)
    weights = torch.where(is_anchor, _ANCHOR_WEIGHT, 1.0)[:, None]
    scaling = Scaling(_first_gain(scores), scores.values.new_zeros(classes))
    confusion = first_confusion(classes, scores.values.device)
    for _ in range(_EM_STEPS):
        logits = scaling.logits(scores)
        from_image = logits.softmax()
        posterior = apply_labels(logits, samples.given, confusion, trust=1).settled(samples.verified)

        del confusion  # frees its memory for the next one
        weighted = posterior.with_values(posterior.values * weights)
        confusion = estimate_confusion(weighted, from_image, samples.given, classes)
        scaling = Scaling(
            next_gain(scaling.gain, scores, from_image, posterior), next_shift(scaling.shift, from_image, posterior)
        )
    return Calibration(scaling, confusion, from_image, posterior)


def _first_gain(scores: Beliefs) -> torch.Tensor:
    spread = scores.values.std(1, correction=0).mean().clamp(min=1e-6)
    return (_FIRST_SPREAD / spread).clamp(max=_HIGHEST_FIRST_GAIN)


def next_gain(gain: torch.Tensor, scores: Beliefs, from_image: Beliefs, posterior: Beliefs) -> torch.Tensor:
    """Take one step of Newton's method on the expected log-likelihood, the sum of posterior x log(from_image).

    Its slope in the gain is the mean score under the posterior less that under `from_image`. Its curvature is minus
    the variance of the scores under `from_image`.
    """
    slope = ((posterior.values - from_image.values) * scores.values).sum()
    mean = (from_image.values * scores.values).sum(1, keepdim=True)
    variance = (from_image.values * (scores.values - mean).square()).sum()
    lowest, highest = _GAIN_STEP_LIMITS
    return (gain + slope / (variance + 1e-6)).clamp(gain * lowest, gain * highest)


def next_shift(shift: torch.Tensor, from_image: Beliefs, posterior: Beliefs) -> torch.Tensor:
    """Move each class's predicted size to its size under the posterior. One imagined sample keeps the ratio finite."""
    classes = len(shift)
    return shift + ((posterior.totals(classes) + 1) / (from_image.totals(classes) + 1)).log()
