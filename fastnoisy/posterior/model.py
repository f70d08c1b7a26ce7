"""Fitting and applying the label model:

P(true | image, given)  is proportional to  P(true | image) T[true, given] ^ trust
"""

from dataclasses import dataclass

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.calibration import calibrate
from fastnoisy.posterior.confusion import apply_labels
from fastnoisy.posterior.folds import Samples
from fastnoisy.posterior.heads import Heads, fit_discriminants, fit_softmax
from fastnoisy.posterior.trust import fit_trust
from fastnoisy.shards.format import ABSENT

MAX_CLASSES = 10_000
"""T is dense: 400 MB at this size."""
_MOST_FOR_SOFTMAX = 10_000_000
"""Samples x classes. Past it, logistic regression takes too long, and the second head is a discriminant too."""
_FEWEST_TO_JUDGE = 3
"""With fewer samples in a class, the head that judges one of them has seen one other at most."""
_RARE_LABEL_SHARE = 0.9
"""What a label that cannot be judged keeps of its sample's posterior. The rest still ranks such samples."""


@dataclass(frozen=True)
class LabelModel:
    heads: Heads
    """Calibrated, and on the features as they come."""
    confusion: torch.Tensor
    trust: torch.Tensor
    is_rare: torch.Tensor
    """The given classes with too few samples for a head to confirm or doubt one of them."""

    def tensors(self) -> list[torch.Tensor]:
        return [*self.heads, self.confusion, self.trust]

    def posterior(self, samples: Samples) -> Beliefs:
        logits = self.heads.scores(samples.features.float(), samples.folds, samples.given, samples.verified)
        beliefs = apply_labels(logits, samples.given, self.confusion, self.trust)
        return self._keep_rare_labels(beliefs, samples.given).settled(samples.verified)

    def _keep_rare_labels(self, beliefs: Beliefs, given: torch.Tensor) -> Beliefs:
        is_rare = self.is_rare[given] & (given != ABSENT)
        kept = torch.lerp(beliefs.values, beliefs.settled(given).values, _RARE_LABEL_SHARE)
        return beliefs.with_values(torch.where(is_rare[:, None], kept, beliefs.values))


@torch.no_grad()
def fit_label_model(samples: Samples, classes: int) -> LabelModel:
    """Fit a head on the labels as they are, and then one on the posterior.

    More rounds would fit the labels better and find wrong ones worse: the head starts to learn the labellers' habits.
    """
    features, centre, scale = _standardize(samples.features)
    targets = Beliefs(samples.best().clamp(min=0)[:, None], (samples.best() != ABSENT).float()[:, None])
    is_rare = targets.totals(classes) < _FEWEST_TO_JUDGE
    second_fit = fit_softmax if len(features) * classes <= _MOST_FOR_SOFTMAX else fit_discriminants

    for fit_heads in (fit_discriminants, second_fit):
        heads = fit_heads(features, samples.folds, targets, classes)
        scores = heads.scores(features, samples.folds, samples.given, samples.verified)
        calibration = calibrate(scores, samples, classes)
        logits = calibration.scaling.logits(scores)
        trust = fit_trust(logits, samples, calibration)
        targets = apply_labels(logits, samples.given, calibration.confusion, trust).settled(samples.verified)

    heads = calibration.scaling.heads(heads)
    weight = heads.weight / scale
    return LabelModel(Heads(weight, heads.bias - weight @ centre), calibration.confusion, trust, is_rare)


def _standardize(raw: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return (raw - centre) / scale, whose mean variance is 1, with the centre and the scale."""
    features = raw.to(torch.float32, copy=True)
    centre = features.mean(0)
    features -= centre
    variance = torch.linalg.vector_norm(features, dim=1).square().mean() / len(centre)
    scale = variance.sqrt().clamp(min=1e-6)
    features /= scale
    return features, centre, scale
