"""The label model for a classifier's out-of-sample probabilities, which take the place of the heads' scores."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import Scaling, calibrate
from fastnoisy.posterior.confusion import apply_labels
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.heads import CANDIDATES, _candidates
from fastnoisy.posterior.trust import fit_trust

_LEAST_PROBABILITY = 1e-6
"""A forest's or a rounded table's 0 means unlikely, not impossible."""


@dataclass(frozen=True)
class ProbabilityModel:
    scaling: Scaling
    confusion: torch.Tensor
    trust: torch.Tensor

    def posterior(self, samples: Samples) -> Beliefs:
        logits = self.scaling.logits(_scores(samples))
        return apply_labels(logits, samples.given, self.confusion, self.trust).settled(samples.verified)


def fit_probability_model(parts: Iterable[Samples], classes: int) -> ProbabilityModel:
    """The samples come some at a time, with the probabilities as their features."""
    scored = [(_scores(part), part._replace(features=part.features[:, :0].clone())) for part in parts]
    scores = Beliefs(*map(torch.cat, zip(*(pair[0] for pair in scored), strict=True)))
    samples = Samples(*map(torch.cat, zip(*(pair[1] for pair in scored), strict=True)))
    calibration = calibrate(scores, samples, classes)
    trust = fit_trust(calibration.scaling.logits(scores), samples, calibration)
    return ProbabilityModel(calibration.scaling, calibration.confusion, trust)


def _scores(samples: Samples) -> Beliefs:
    logits = samples.features.clamp(min=_LEAST_PROBABILITY).log()
    if logits.shape[1] <= CANDIDATES:
        return Beliefs(torch.arange(logits.shape[1]).expand_as(logits), logits)
    classes = _candidates(logits, [samples.given, samples.verified])
    return Beliefs(classes, logits.gather(1, classes))
