"""One round of self-training: fit the experts on the targets, calibrate them, and take new targets from the posterior.

Folds alone do not keep a label from vouching for itself. It would shape the other folds' targets in one round, and
come back through them in the next. So each fold has a chain of targets of its own, which never sees that fold's labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastnoisy.posterior.calibration import BOLD, Calibration, Start, calibrate, spreads
from fastnoisy.posterior.confusion import estimate_confusion
from fastnoisy.posterior.evidence import EXPERTS_OF_A_VIEW, Evidence, Experts, Placed
from fastnoisy.posterior.folds import FOLDS, Samples
from fastnoisy.posterior.heads import Heads, fit_heads, second_moments
from fastnoisy.posterior.targets import Targets, next_targets
from fastnoisy.posterior.trust import measure_coupling


class Round(NamedTuple):
    chains: list[list[Heads]]
    """For each hidden fold, the heads of each view."""
    experts: Experts
    """They judge each fold by the chain that it is hidden from."""
    calibration: Calibration
    shares: torch.Tensor
    """Each view's say in the logits. They sum to 1."""
    coupling: float


class Rounds:
    def __init__(self, views: Sequence[Placed], samples: Samples, classes: int) -> None:
        self.views = views
        self.samples = samples
        self.classes = classes
        self.moments = [second_moments(view.points, samples.folds) for view in views]

    def fit(self, targets: list[Targets], previous: Round | None = None) -> Round:
        """Fit and calibrate the experts on each chain's targets."""
        folds = self.samples.folds
        targets = [own.only(folds != hidden) for hidden, own in enumerate(targets)]
        chains = [
            [
                fit_heads(view.points, folds, hidden, moments, targets[hidden], self.classes + 1)
                for view, moments in zip(self.views, self.moments, strict=True)
            ]
            for hidden in range(FOLDS)
        ]
        heads = [_heads_of_hidden_folds(of_view) for of_view in zip(*chains, strict=True)]
        if previous is None:
            equal_shares = self.moments[0].new_full((len(self.views),), 1 / len(self.views))
            first = self.calibrated(chains, Experts(heads, targets, equal_shares), 0, BOLD)
            if len(self.views) == 1:
                return first
            previous = first._replace(coupling=0)  # once more, since a poor view's equal say has misled this fit
        return self.calibrated(chains, Experts(heads, targets, previous.shares), previous.coupling, BOLD)

    def calibrated(self, chains: list[list[Heads]], experts: Experts, coupling: float, start: Start) -> Round:
        evidence = experts.evidence(self.views, self.samples)
        sizes = torch.stack([targets.sizes(self.classes + 1) for targets in experts.targets]).sum(0)
        first_say = experts.shares.repeat_interleave(EXPERTS_OF_A_VIEW) / EXPERTS_OF_A_VIEW
        calibration = calibrate(evidence, self.samples, sizes > 0, coupling, start, first_say)
        shares = _shares(calibration, evidence, len(self.views))
        return Round(chains, experts, calibration, shares, measure_coupling(calibration, self.samples))

    def next_targets(self, last: Round) -> list[Targets]:
        """Return each chain's targets for the next round, from its own experts.

        Two things keep the experts from learning the noise. T is counted as if they were always right, so a label
        counts for little against a class that it is often confused with. And all classes get the same shift, so that
        none grows or shrinks with the labeller's habits.
        """
        given = self.samples.given
        known = self.samples.known(self.classes)
        scaling = last.calibration.scaling.balanced()
        logits = last.calibration.logits
        change = scaling.shift - last.calibration.scaling.shift
        predicted = logits.with_values(logits.values + change[logits.classes]).likeliest()
        counted = logits.settled(predicted).settled(known)
        confusion = estimate_confusion(counted, counted, given, self.classes, coupling=0)
        labeller = last.calibration.labeller._replace(confusion=confusion)

        chains = []
        for heads, targets in zip(last.chains, last.experts.targets, strict=True):
            evidence = Experts(heads, [targets] * FOLDS, last.shares).evidence(self.views, self.samples)
            posterior = labeller.posterior(scaling.logits(evidence), given).settled(known)
            chains.append(next_targets(posterior, self.samples, self.classes))
        return chains


def _heads_of_hidden_folds(chains: Sequence[Heads]) -> Heads:
    weights = [heads.weight[hidden] for hidden, heads in enumerate(chains)]
    biases = [heads.bias[hidden] for hidden, heads in enumerate(chains)]
    return Heads(torch.stack(weights), torch.stack(biases))


def _shares(calibration: Calibration, evidence: Evidence, views: int) -> torch.Tensor:
    """Return how much of the logits' spread comes from each view. If none has a gain, they share alike."""
    by_view = (calibration.scaling.gains * spreads(evidence)).view(views, -1).sum(1) + 1e-9
    return by_view / by_view.sum()
