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

_SHORTLIST_ABOVE = 1024
"""With more classes, only the first round searches them all. Later rounds score the candidates that it has found."""


class Round(NamedTuple):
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
        self.shortlist: torch.Tensor | None = None

    def first(self, targets: Targets) -> Round:
        """Fit and calibrate the experts on targets that all chains start from."""
        equal_shares = self.moments[0].new_full((len(self.views),), 1 / len(self.views))
        first = self.calibrated(self._experts([targets] * FOLDS, equal_shares), 0, BOLD)
        if len(self.views) > 1:  # once more, since a poor view's equal say has misled that fit
            first = self.calibrated(first.experts._replace(shares=first.shares), 0, BOLD)
        if self.classes > _SHORTLIST_ABOVE:
            self.shortlist = first.calibration.logits.classes
        return first

    def fit(self, targets: list[Targets], previous: Round) -> Round:
        """Fit and calibrate the experts on each chain's targets."""
        return self.calibrated(self._experts(targets, previous.shares), previous.coupling, BOLD)

    def _experts(self, targets: list[Targets], shares: torch.Tensor) -> Experts:
        targets = [own.only(self.samples.folds != hidden) for hidden, own in enumerate(targets)]
        chains = [self._heads(own, hidden, [hidden]) for hidden, own in enumerate(targets)]
        heads = [Heads(*map(torch.cat, zip(*of_view, strict=True))) for of_view in zip(*chains, strict=True)]
        return Experts(heads, targets, shares)

    def _heads(self, targets: Targets, hidden: int, judged: Sequence[int]) -> list[Heads]:
        """Return a chain's heads in each view. They are not kept: all chains' take 840 MB at 21,841 classes."""
        return [
            fit_heads(view.points, self.samples.folds, hidden, moments, targets, self.classes + 1, judged)
            for view, moments in zip(self.views, self.moments, strict=True)
        ]

    def calibrated(self, experts: Experts, coupling: float, start: Start) -> Round:
        evidence = experts.evidence(self.views, self.samples, self.shortlist)
        sizes = torch.stack([targets.sizes(self.classes + 1) for targets in experts.targets]).sum(0)
        first_say = experts.shares.repeat_interleave(EXPERTS_OF_A_VIEW) / EXPERTS_OF_A_VIEW
        calibration = calibrate(evidence, self.samples, sizes > 0, coupling, start, first_say)
        shares = _shares(calibration, evidence, len(self.views))
        return Round(experts, calibration, shares, measure_coupling(calibration, self.samples))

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

        def of_chain(hidden: int, targets: Targets) -> Targets:
            experts = Experts(self._heads(targets, hidden, range(FOLDS)), [targets] * FOLDS, last.shares)
            logits = scaling.logits(experts.evidence(self.views, self.samples, self.shortlist))
            return next_targets(labeller.posterior(logits, given).settled(known), self.samples, self.classes)

        return [of_chain(hidden, targets) for hidden, targets in enumerate(last.experts.targets)]


def _shares(calibration: Calibration, evidence: Evidence, views: int) -> torch.Tensor:
    """Return how much of the logits' spread comes from each view. If none has a gain, they share alike."""
    by_view = (calibration.scaling.gains * spreads(evidence)).view(views, -1).sum(1) + 1e-9
    return by_view / by_view.sum()
