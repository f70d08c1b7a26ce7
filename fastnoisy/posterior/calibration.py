"""EM for the likelihood of the labels: it turns the experts' scores into probabilities, and finds T.

The true class is the hidden variable. The E-step is Bayes' rule. The M-step updates T, a gain for each expert (an
inverse temperature), and a shift for each class. The scores are out of fold, so an expert gets a gain only as far as
it predicts labels that it has not seen.
"""

from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.confusion import Labeller, estimate_confusion, first_labeller
from fastnoisy.posterior.evidence import Evidence, with_other_classes
from fastnoisy.posterior.folds import Samples
from fastnoisy.shards.format import ABSENT

_EM_STEPS = 15
"""Enough for the gains to settle from a start that is ten times off."""
_ANCHOR_WEIGHT = 3.0
"""How many samples one that was verified at random counts for in T. Its count is exact, and theirs are estimates."""
_LEAST_SPREAD = 0.2
"""Scores that differ by less carry nothing, and must not be blown up."""
_LONGEST_STEP = 1.0
"""The most by which one step may change the spread of the logits. Newton's method overshoots a saturated softmax."""
_DAMPING = 1.0
"""Added to the curvature, which is singular when two experts say the same."""
_RULED_OUT = -1e4
"""The shift of a class that no sample has as its target. Its probability is 0, and stays so."""
_ROWS_AT_A_TIME = 16_384
"""What a step works out for so many samples stays in a CPU's cache."""


class Start(NamedTuple):
    """Where EM starts. It matters: sure experts with noisy labels fit much like unsure ones with clean labels."""

    spread: float
    """The standard deviation of a sample's logits."""
    noise_rate: float
    steps_before_noise: int
    """Steps that fit only the gains and the shifts, and leave T as it starts."""


BOLD = Start(spread=3.0, noise_rate=0.2, steps_before_noise=0)
"""The experts are taken to be sure, and what disagrees with them is noise."""
CAUTIOUS = Start(spread=2.0, noise_rate=0.02, steps_before_noise=5)
"""The labels are taken to be right, and noise is only what no doubt of the experts can explain."""


class Scaling(NamedTuple):
    """A logit is the sum over the experts of gain x score, plus the class's shift."""

    gains: torch.Tensor
    shift: torch.Tensor

    def logits(self, evidence: Evidence) -> Beliefs:
        return Beliefs(evidence.classes, evidence.scores @ self.gains + self.shift[evidence.classes])

    def balanced(self) -> "Scaling":
        """Return this scaling with the same shift for all possible classes. Junk keeps its own."""
        is_class = self.shift > _RULED_OUT / 2
        is_class[-1] = False
        mean = (self.shift * is_class).sum() / is_class.sum().clamp(min=1)
        return Scaling(self.gains, torch.where(is_class, mean, self.shift))


class Calibration(NamedTuple):
    scaling: Scaling
    labeller: Labeller
    logits: Beliefs
    """Of P(true | image)."""
    posterior: Beliefs
    """P(true | image, labels)."""


def calibrate(
    evidence: Evidence,
    samples: Samples,
    is_possible: torch.Tensor,
    coupling: float,
    start: Start,
    first_say: torch.Tensor | float = 1,
) -> Calibration:
    """Run EM. `is_possible` says for each class, and then for junk, whether the experts know it.

    `first_say` is each expert's share of the logits at the start.

    Reviewed samples were picked for what their features and given labels showed. EM is unbiased under that as long as
    they count once, like the samples that were not picked. So only the other verified samples anchor T.
    """
    classes = len(is_possible) - 1
    known = samples.known(classes)
    weights = torch.where(samples.is_anchor(), _ANCHOR_WEIGHT, 1.0)[:, None]
    unit = spreads(evidence)
    scaling = Scaling(start.spread * first_say / unit, torch.where(is_possible, 0.0, _RULED_OUT))
    labeller = first_labeller(samples.given, classes, start.noise_rate)
    from_image = Beliefs(evidence.classes, evidence.scores.new_empty(evidence.classes.shape))
    posterior = from_image.with_values(torch.empty_like(from_image.values))
    for step in range(start.steps_before_noise + _EM_STEPS):
        for rows in _blocks(evidence):
            logits = with_other_classes(scaling.logits(evidence.rows(rows)), classes)
            from_image.values[rows] = logits.softmax().values
            posterior.values[rows] = labeller.posterior(logits, samples.given[rows]).settled(known[rows]).values

        if step >= start.steps_before_noise:
            weighted = posterior.with_values(posterior.values * weights)
            confusion = estimate_confusion(weighted, from_image, samples.given, classes, coupling)
            labeller = labeller._replace(confusion=confusion)
        gains = next_gains(scaling.gains, unit, evidence, from_image, posterior)
        scaling = Scaling(gains, next_shift(scaling.shift, from_image, posterior))
    logits = scaling.logits(evidence)
    return Calibration(scaling, labeller, logits, labeller.posterior(logits, samples.given).settled(known))


def _blocks(evidence: Evidence) -> list[slice]:
    return [slice(start, start + _ROWS_AT_A_TIME) for start in range(0, len(evidence.classes), _ROWS_AT_A_TIME)]


def explained(calibration: Calibration, samples: Samples) -> torch.Tensor:
    """Return log P(given | image) - log P(given): how much better than chance each image predicts its given label."""
    logits = with_other_classes(calibration.logits, calibration.labeller.confusion.classes)
    likelihood = calibration.labeller.log_likelihood(logits.classes, samples.given)
    gain = (logits.values.log_softmax(1) + likelihood).logsumexp(1) - likelihood[:, -1]
    return gain * (samples.given != ABSENT)


def spreads(evidence: Evidence) -> torch.Tensor:
    """Return, for each expert, the usual standard deviation of a sample's scores over the classes."""
    scores = evidence.scores[:, :-1]
    deviations = scores - scores.mean(1, keepdim=True)
    return deviations.square().mean((0, 1)).sqrt().clamp(min=_LEAST_SPREAD)


def next_gains(
    gains: torch.Tensor, unit: torch.Tensor, evidence: Evidence, from_image: Beliefs, posterior: Beliefs
) -> torch.Tensor:
    """Take one step of Newton's method on the expected log-likelihood, the sum of posterior x log(from_image).

    Its slope in a gain is the expert's mean score under the posterior less that under `from_image`. Its curvature is
    minus the covariance of the experts' scores under `from_image`. Scores are measured in `unit`, their spreads.
    """
    slope = torch.zeros_like(gains)
    curvature = gains.new_zeros(len(gains), len(gains))
    for rows in _blocks(evidence):
        scores = evidence.scores[rows]
        probabilities = from_image.values[rows]
        deviations = ((scores - probabilities[:, None] @ scores) / unit).flatten(0, 1)
        slope += posterior.values[rows].flatten() @ deviations
        curvature += (deviations.T * probabilities.flatten()) @ deviations

    is_free = (gains > 0) | (slope > 0)  # no gain goes below 0
    curvature = curvature * torch.outer(is_free, is_free)
    curvature.diagonal().add_(_DAMPING)
    step = torch.linalg.solve(curvature, slope * is_free)
    step /= (step.abs().sum() / _LONGEST_STEP).clamp(min=1)
    return (gains + step / unit).clamp(min=0)


def next_shift(shift: torch.Tensor, from_image: Beliefs, posterior: Beliefs) -> torch.Tensor:
    """Move each class's predicted size to its size under the posterior. One imagined sample keeps the ratio finite."""
    count = len(shift)
    return shift + ((posterior.totals(count) + 1) / (from_image.totals(count) + 1)).log()
