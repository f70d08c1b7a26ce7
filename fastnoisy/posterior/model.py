"""Fitting and applying the label model:

P(true | image, given)  is proportional to  P(true | image) T[true, given] ^ trust
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fastnoisy.models.confusion import Confusion
from fastnoisy.models.sums import sum_by
from fastnoisy.posterior import districts
from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import Calibration, Scaling
from fastnoisy.posterior.confusion import Labeller
from fastnoisy.posterior.evidence import Evidence, Experts, Placed
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.neighbours import Voters, choose_voters
from fastnoisy.posterior.selection import self_train
from fastnoisy.posterior.space import Space, fit_space
from fastnoisy.posterior.trust import fit_trust
from fastnoisy.shards.format import ABSENT

_DISTRICTS_FROM = 100_000
"""Fitted samples. So many are a sample of large data, where the search for neighbours would be most of the work."""
_FEWEST_TO_JUDGE = 3
"""With fewer samples in a class, the head that judges one of them has seen one other at most."""
_RARE_LABEL_SHARE = 0.9
"""What a label that cannot be judged keeps of its sample's posterior. The rest still ranks such samples."""


@dataclass(frozen=True)
class BayesRule:
    """From the experts' evidence and a sample's labels to its posterior."""

    scaling: Scaling
    labeller: Labeller
    trust: torch.Tensor
    is_rare: torch.Tensor
    """The given classes with too few samples for a head to confirm or doubt one of them."""

    @classmethod
    def of(cls, calibration: Calibration, samples: Samples, coupling: float) -> "BayesRule":
        labels = samples.best()
        sizes = sum_by(labels.clamp(min=0), (labels != ABSENT).float(), calibration.labeller.confusion.classes)
        trust = fit_trust(calibration, samples, coupling)
        return cls(calibration.scaling, calibration.labeller, trust, sizes < _FEWEST_TO_JUDGE)

    def posterior(self, evidence: Evidence, samples: Samples) -> Beliefs:
        return self.from_logits(self.scaling.logits(evidence), samples)

    def from_logits(self, logits: Beliefs, samples: Samples) -> Beliefs:
        beliefs = self.labeller.posterior(logits, samples.given, self.trust)
        beliefs = self._keep_rare_labels(beliefs, samples.given)
        return beliefs.settled(samples.known(len(self.is_rare))).without_junk()

    def _keep_rare_labels(self, beliefs: Beliefs, given: torch.Tensor) -> Beliefs:
        is_rare = self.is_rare[given] & (given != ABSENT)
        kept = torch.lerp(beliefs.values, beliefs.settled(given).values, _RARE_LABEL_SHARE)
        return beliefs.with_values(torch.where(is_rare[:, None], kept, beliefs.values))


@dataclass(frozen=True)
class _Model:
    spaces: list[Space]
    voters: list[Voters]
    experts: Experts
    rule: BayesRule
    shares: list[float]
    """Each view's say. They sum to 1."""
    fitted: Beliefs
    """The posterior of the samples that it was fitted on. Asking `posterior` for it would repeat the searches."""

    @property
    def confusion(self) -> Confusion:
        """T[true, given]."""
        return self.rule.labeller.confusion

    @property
    def trust(self) -> torch.Tensor:
        return self.rule.trust

    def tensors(self) -> list[torch.Tensor]:
        """Return the calibrated parameters, which ranks that each made the same fit may average in place.

        T is not among them, since the ranks may list different cells.
        """
        return [*self.rule.scaling, self.trust]

    def _posterior(self, views: Sequence[Samples]) -> Beliefs:
        placed = []
        for samples, space, voters in zip(views, self.spaces, self.voters, strict=True):
            points = space.points(samples.features)
            placed.append(Placed(points, voters.nearest(points, samples.folds)))
        return self.rule.posterior(self.experts.evidence(placed, views[0]), views[0])


class LabelModel(_Model):
    def posterior(self, samples: Samples) -> Beliefs:
        """Return P(true | image, labels). A row sums to 1 less the probability of junk."""
        return self._posterior([samples])


class PooledModel(_Model):
    def posterior(self, views: Sequence[Samples]) -> Beliefs:
        """Return P(true | image, labels) from the same samples in each view, in the order of the fit."""
        return self._posterior(views)


def fit_label_model(samples: Samples, classes: int) -> LabelModel:
    return LabelModel(**vars(fit_pooled([samples], classes)))


@torch.no_grad()
def fit_pooled(views: Sequence[Samples], classes: int) -> PooledModel:
    """Fit one model on several sets of features of the same samples. Each counts as far as it predicts the labels."""
    samples = views[0]
    by_district = len(samples.folds) >= _DISTRICTS_FROM and classes <= districts.MOST_CLASSES
    spaces = []
    voters = []
    placed = []
    for view in views:
        spaces.append(fit_space(view.features))
        points = spaces[-1].points(view.features)
        voters.append(choose_voters(spaces[-1], points, samples.folds, by_district=by_district))
        placed.append(Placed(points, voters[-1].nearest(points, samples.folds)))
    last = self_train(placed, samples, classes)
    rule = BayesRule.of(last.calibration, samples, last.coupling)
    fitted = rule.from_logits(last.calibration.logits, samples)
    return PooledModel(spaces, voters, last.experts, rule, last.shares.tolist(), fitted)
