"""The coupling of the labeller's mistakes with the head's, and the trust: the power of T in Bayes' rule.

A trust of 1 is right for a labeller who errs whatever the image shows. People, and search engines, err on the images
that the head finds hard too, and in the same direction. There a label is weaker evidence than T says.
"""

from typing import NamedTuple

import torch

from fastnoisy.models.confusion import Confusion
from fastnoisy.models.sums import sum_by
from fastnoisy.posterior.calibration import Calibration
from fastnoisy.posterior.confusion import mistakes
from fastnoisy.posterior.folds import Samples
from fastnoisy.shards.format import ABSENT

_CORRELATIONS = (0.4, 0.7)
"""Where coupling starts, and where it is full. Mistakes that ignore the image stay below, and people's reach it."""
_BEYOND_CHANCE = (0.3, 0.7)
"""The same for the share of the labeller's pattern that is more than chance."""
_CONFIDENCES = (0.55, 0.75)
"""The same for the experts' mean confidence. Weak experts err on images that no person finds hard."""
_ANCHORS_TO_HALVE = 10
"""Coupling is an assumption in place of verified labels. With this many in each class, half of it is left."""
_LOWEST_EXPECTED = 0.55
"""No lower trust is assumed, though verified labels may show one."""
_DISCOUNT = 1.3
"""What a fully coupled label's evidence is overrated by, in nats. It was measured on crowd workers' labels."""
_CHOICES = (0.3, 1.0, 36)
"""The lowest and the highest trust that is tried, and how many: steps of 0.02."""
_PRIOR_SPREAD = 0.15
"""The standard deviation of the prior around the expected trust, so that a few verified labels move it little."""
_LEAST_LIKELIHOOD = 1e-4
"""A verified label may itself be wrong, and one such must not decide the trust."""


def fit_trust(calibration: Calibration, samples: Samples, coupling: float) -> torch.Tensor:
    """Expect a trust from the coupling, and move it towards the one that best predicts the verified labels."""
    discounted = _DISCOUNT / _label_evidence(calibration, samples).clamp(min=_DISCOUNT)
    expected = 1 - coupling * discounted.clamp(max=1 - _LOWEST_EXPECTED)
    choices = torch.linspace(*_CHOICES, device=samples.given.device)
    log_prior = -((choices - expected) / _PRIOR_SPREAD).square() / 2

    has_both = (samples.given != ABSENT) & (samples.verified != ABSENT)
    logits = calibration.logits.rows(has_both)
    likelihoods = [
        calibration.labeller.posterior(logits, samples.given[has_both], trust).of(samples.verified[has_both])
        for trust in choices
    ]
    log_likelihood = torch.stack(likelihoods).clamp(min=_LEAST_LIKELIHOOD).log().sum(1)
    return choices[(log_likelihood + log_prior).argmax()]


def _label_evidence(calibration: Calibration, samples: Samples) -> torch.Tensor:
    """Return how strongly a wrong label usually speaks for itself against the true class, in nats."""
    confusion = calibration.labeller.confusion
    wrong = mistakes(calibration.posterior, samples.given, confusion.classes)
    ratios = confusion.diagonal[wrong.given] / confusion.at(wrong.true, wrong.given)
    return (wrong.excess * ratios.log()).sum() / wrong.excess.sum().clamp(min=1e-9)


def measure_coupling(calibration: Calibration, samples: Samples) -> float:
    """Return how far, from 0 to 1, the labeller is taken to err where the experts do.

    It rises with the correlation between the pairs of classes that each confuses, and with the share of the labeller's
    pattern that is more than chance. Chance gives counts a variance equal to their mean.
    """
    classes = calibration.labeller.confusion.classes
    from_image = calibration.logits.softmax()
    in_classes = from_image.without_junk()
    wrong = mistakes(calibration.posterior, samples.given, classes)
    by_labeller = _Pattern.of(wrong)
    by_experts = _Pattern.of(mistakes(from_image, in_classes.likeliest(), classes))

    labeller_square = by_labeller.dot(by_labeller).clamp(min=1e-9)
    experts_square = by_experts.dot(by_experts).clamp(min=1e-9)
    correlation = by_labeller.dot(by_experts) / (labeller_square * experts_square).sqrt()
    beyond_chance = 1 - wrong.excess.sum() / labeller_square
    confidence = in_classes.values.amax(1).sum() / in_classes.values.sum().clamp(min=1e-9)
    anchors = (samples.is_anchor() & (samples.given != ABSENT)).sum() / classes
    coupling = _ramp(correlation, *_CORRELATIONS) * _ramp(beyond_chance, *_BEYOND_CHANCE)
    coupling *= _ramp(confidence, *_CONFIDENCES)
    return float(coupling / (1 + anchors / _ANCHORS_TO_HALVE))


class _Pattern(NamedTuple):
    """The counts of mistakes, less what the totals of their rows and columns alone would give.

    That is the outer product of `rows` and `columns` without its diagonal, which is too large to be written out.
    """

    counts: Confusion
    rows: torch.Tensor
    columns: torch.Tensor

    @classmethod
    def of(cls, counts: Confusion) -> "_Pattern":
        values = counts.excess.double()  # the terms of `dot` nearly cancel
        rows = sum_by(counts.true, values, counts.classes)
        columns = sum_by(counts.given, values, counts.classes)
        off_diagonal = rows.sum() * columns.sum() - rows @ columns
        return cls(counts, rows * values.sum() / off_diagonal.clamp(min=1e-9), columns)

    def dot(self, other: "_Pattern") -> torch.Tensor:
        """Return the sum of the products of the two patterns' entries."""
        both_counted = self.counts.excess.double() @ other.counts.excess_at(self.counts.cells).double()
        rows = self.rows * other.rows
        columns = self.columns * other.columns
        both_expected = rows.sum() * columns.sum() - rows @ columns
        return both_counted - self._dot_expected(other) - other._dot_expected(self) + both_expected

    def _dot_expected(self, other: "_Pattern") -> torch.Tensor:
        return (self.counts.excess * other.rows[self.counts.true] * other.columns[self.counts.given]).sum()


def _ramp(value: torch.Tensor, start: float, full: float) -> torch.Tensor:
    return ((value - start) / (full - start)).clamp(0, 1)
