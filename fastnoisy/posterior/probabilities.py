"""The label model for a classifier's out-of-sample probabilities, which are its one expert."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import BOLD, CAUTIOUS, calibrate
from fastnoisy.posterior.evidence import Evidence, choose_candidates
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.model import BayesRule
from fastnoisy.posterior.selection import is_informative
from fastnoisy.posterior.trust import measure_coupling

_LEAST_PROBABILITY = 1e-6
"""A forest's or a rounded table's 0 means unlikely, not impossible."""


@dataclass(frozen=True)
class ProbabilityModel:
    rule: BayesRule

    def posterior(self, samples: Samples) -> Beliefs:
        return self.rule.posterior(_evidence(samples), samples)


def fit_probability_model(parts: Iterable[Samples], classes: int) -> ProbabilityModel:
    """The samples come some at a time, with the probabilities as their features, of which only candidates are kept."""
    evidence_parts = []
    label_parts = []
    for part in parts:
        evidence_parts.append(_evidence(part))
        label_parts.append(part._replace(features=part.features.new_empty(len(part.features), 0)))
    evidence = Evidence(*map(torch.cat, zip(*evidence_parts, strict=True)))
    samples = Samples(*map(torch.cat, zip(*label_parts, strict=True)))

    is_possible = torch.arange(classes + 1, device=samples.given.device) < classes  # probabilities cannot show junk
    coupling = measure_coupling(calibrate(evidence, samples, is_possible, 0, BOLD), samples)
    calibration = calibrate(evidence, samples, is_possible, coupling, BOLD)
    if not is_informative(calibration, samples):
        calibration = calibrate(evidence, samples, is_possible, 0, CAUTIOUS)
    return ProbabilityModel(BayesRule.of(calibration, samples, coupling))


def _evidence(samples: Samples) -> Evidence:
    logits = samples.features.clamp(min=_LEAST_PROBABILITY).log()
    candidates = choose_candidates(logits, samples.given, samples.verified)
    with_junk = torch.nn.functional.pad(logits, (0, 1))
    return Evidence(candidates, with_junk.gather(1, candidates)[:, :, None])
