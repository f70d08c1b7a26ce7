"""Fitting P(true | image) and the confusion matrix T[true, given] by turns, and applying them.

The posterior is proportional to P(true | image) T[true, given] ^ trust. With trust 1 that is Bayes' rule for a labeller
who errs whatever the image shows. People, and search engines, err on the images that the head finds hard too, so there
a label is weaker evidence than T says, and the trust is lower.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from fastnoisy.posterior.heads import FOLDS, Beliefs, Heads, fit_discriminants, fit_softmax
from fastnoisy.shards import sides
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

MAX_CLASSES = 10_000
_FITTED = 100_000
_FITTED_FOR_EACH_CLASS = 40
_MOST_FOR_SOFTMAX = 10_000_000
"""Samples x classes. Past it, the second head is a discriminant too."""
_EM_STEPS = 15
_ANCHOR = 3.0
"""How many samples one that was verified at random counts for in T."""
_PSEUDO_COUNT = 3.0
"""Imagined wrong labels in each row of T."""
_LOOK_ALIKE_SHARE = 0.5
_LOWEST_TRUST = 0.45
_TRUST_SPREAD = 0.15
_FEWEST_TO_JUDGE = 3


class Samples(NamedTuple):
    features: torch.Tensor
    folds: torch.Tensor
    given: torch.Tensor
    verified: torch.Tensor
    reviewed: torch.Tensor

    @classmethod
    def of(cls, features: torch.Tensor, ids: np.ndarray, labels: Labels) -> "Samples":
        columns = (
            sides.folds(labels.groups[ids], FOLDS, "folds"),
            labels.given[ids],
            labels.verified[ids],
            np.broadcast_to(labels.reviewed, len(labels.given))[ids],
        )
        return cls(features, *(torch.from_numpy(column).to(features.device, torch.long) for column in columns))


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
        scores = self.heads.scores(samples.features.float(), samples.folds, samples.given, samples.verified)
        beliefs = _combine(scores, samples.given, self.confusion, self.trust)
        keeps = self.is_rare[samples.given] & (samples.given != ABSENT)
        trusted = torch.lerp(beliefs.values, (scores.classes == samples.given[:, None]).float(), 0.9)
        return _clamp(beliefs._replace(values=torch.where(keeps[:, None], trusted, beliefs.values)), samples.verified)


def choose_fitted(ids: np.ndarray, labels: Labels, classes: int, seed: int) -> np.ndarray:
    """Return the sorted ids to fit on: a uniform sample of large data, and verified ones up to half as many again.

    Copies with the same labels are one piece of evidence, so one of them stands for all.
    """
    count = max(_FITTED, _FITTED_FOR_EACH_CLASS * classes)
    columns = labels.verified[ids], labels.given[ids], sides.lots(labels.groups[ids], seed, "posterior")
    order = np.lexsort(columns)
    is_repeat = np.logical_and.reduce([column[order[1:]] == column[order[:-1]] for column in columns])
    ids = ids[order[np.insert(~is_repeat, 0, True)]]
    anchors = ids[count:][labels.without_reviewed().verified[ids[count:]] != ABSENT]
    return np.sort(np.concatenate([ids[:count], anchors[: count // 2]]))


@torch.no_grad()
def fit_label_model(samples: Samples, classes: int) -> LabelModel:
    """Fit a head on the labels as they are, and then one on the posterior.

    More rounds would fit the labels better and find wrong ones worse: the head starts to learn the labellers' habits.
    """
    features = samples.features.to(torch.float32, copy=True)
    centre = features.mean(0)
    scale = (
        (torch.linalg.vector_norm(features.sub_(centre), dim=1).square().mean() / len(centre)).sqrt().clamp(min=1e-6)
    )
    features /= scale
    best = torch.where(samples.verified != ABSENT, samples.verified, samples.given)
    beliefs = Beliefs(best[:, None], torch.ones(len(best), 1, device=best.device))
    is_rare = beliefs.totals(classes) < _FEWEST_TO_JUDGE
    for fit in (fit_discriminants, fit_softmax if len(best) * classes <= _MOST_FOR_SOFTMAX else fit_discriminants):
        heads = fit(features, samples.folds, beliefs, classes)
        scores = heads.scores(features, samples.folds, samples.given, samples.verified)
        gain, shift, confusion, trust = _calibrate(scores, samples, classes)
        model = LabelModel(Heads(heads.weight * gain, heads.bias * gain + shift), confusion, trust, is_rare)
        scores = scores._replace(values=scores.values * gain + shift[scores.classes])
        beliefs = _clamp(_combine(scores, samples.given, confusion, trust), samples.verified)
    weight = model.heads.weight / scale
    return replace(model, heads=Heads(weight, model.heads.bias - weight @ centre))


def _combine(scores: Beliefs, given: torch.Tensor, confusion: torch.Tensor, trust: torch.Tensor | float) -> Beliefs:
    evidence = confusion[scores.classes, given[:, None]].log() * (given != ABSENT)[:, None]
    return scores._replace(values=(scores.values + trust * evidence).softmax(1))


def _clamp(beliefs: Beliefs, verified: torch.Tensor) -> Beliefs:
    known = (beliefs.classes == verified[:, None]).float()
    return beliefs._replace(values=torch.where((verified != ABSENT)[:, None], known, beliefs.values))


def _calibrate(scores: Beliefs, samples: Samples, classes: int) -> tuple[torch.Tensor, ...]:
    """Return the gain and the class shifts of the scores, T and the trust, by EM on the labels' likelihood.

    Reviewed samples were picked for what their features and given labels showed. EM is unbiased under that as long as
    they count once, like the samples that were not picked. So only the others anchor T.
    """
    values, given = scores.values, samples.given
    weights = torch.where((samples.verified != ABSENT) & (samples.reviewed == 0), _ANCHOR, 1.0)[:, None]
    gain = (2 / values.std(1, correction=0).mean().clamp(min=1e-6)).clamp(max=10)
    shift, confusion = values.new_zeros(classes), values.new_full((classes, classes), 0.2 / (classes - 1))
    confusion.fill_diagonal_(0.8)
    for _ in range(_EM_STEPS):
        logits = scores._replace(values=values * gain + shift[scores.classes])
        prior, beliefs = logits.values.softmax(1), _clamp(_combine(logits, given, confusion, 1), samples.verified)
        del confusion
        counts = beliefs._replace(values=beliefs.values * weights).joint(given, classes)
        confusion = _smooth(counts, scores._replace(values=prior).joint(given, classes))
        spread = (prior * (values - (prior * values).sum(1, keepdim=True)).square()).sum()
        gain = (gain + ((beliefs.values - prior) * values).sum() / (spread + 1e-6)).clamp(gain / 2, gain * 1.5)
        shift += ((beliefs.totals(classes) + 1) / (scores._replace(values=prior).totals(classes) + 1)).log()
    logits = scores._replace(values=values * gain + shift[scores.classes])
    coupling = _coupling(beliefs.joint(given, classes), scores._replace(values=prior))
    return gain, shift, confusion, _fit_trust(logits, samples, confusion, 1 - (1 - _LOWEST_TRUST) * coupling)


def _smooth(counts: torch.Tensor, look_alikes: torch.Tensor) -> torch.Tensor:
    """Turn the counts into T, in place.

    Likelihood cannot tell a labeller's confusion of two look-alike classes from the head's, and would give all of it to
    the head. So a part of the wrong labels is dealt out as the head's confusions are.
    """
    right = counts.diagonal().clone()
    wrong, alike = (matrix.fill_diagonal_(0).flatten() for matrix in (counts, look_alikes))
    wrong.lerp_(alike.mul_(wrong.sum() / alike.sum().clamp(min=1e-9)), _LOOK_ALIKE_SHARE)
    counts.add_(_PSEUDO_COUNT * (wrong.sum() + 1) / (wrong.sum() + right.sum() + 2) / (len(counts) - 1))
    counts.diagonal().copy_(right + 1)
    return counts.div_(counts.sum(1, keepdim=True))


def _coupling(counts: torch.Tensor, prior: Beliefs) -> torch.Tensor:
    """Return how far, from 0 to 1, the wrong labels go to the classes between which the head hesitates."""
    predicted = prior.classes.gather(1, prior.values.argmax(1, keepdim=True))[:, 0]
    wrong, alike = (m.fill_diagonal_(0).flatten() for m in (counts, prior.joint(predicted, len(counts))))
    cells = counts.numel() - len(counts)
    products = [a @ b - a.sum() * b.sum() / cells for a, b in ((wrong, alike), (wrong, wrong), (alike, alike))]
    pattern = (1 - wrong.sum() / products[1].clamp(min=1e-9)).clamp(
        0, 1
    )  # chance gives counts a variance of their mean
    return (products[0] / (products[1] * products[2]).clamp(min=1e-12).sqrt()).clamp(0, 1) * pattern


def _fit_trust(logits: Beliefs, samples: Samples, confusion: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Move the expected trust towards the one that best predicts the verified labels, reviewed ones included."""
    both = (samples.given != ABSENT) & (samples.verified != ABSENT)
    logits, choices = Beliefs(*(part[both] for part in logits)), torch.linspace(0.3, 1, 15, device=confusion.device)
    fits = [_combine(logits, samples.given[both], confusion, trust).of(samples.verified[both]) for trust in choices]
    evidence = torch.stack(fits).clamp(min=1e-4).log().sum(1) - ((choices - expected) / _TRUST_SPREAD).square() / 2
    return choices[evidence.argmax()]
