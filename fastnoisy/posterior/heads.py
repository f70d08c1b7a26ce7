"""Linear heads on fixed features, one for each fold. A sample is only ever scored by the head that has not seen it."""

from typing import NamedTuple

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.shards.format import ABSENT

CANDIDATES = 32
"""The classes that are kept for each sample, so that memory does not grow with samples x classes."""
_MOST_LOGITS = 20_000_000
"""Logits computed at a time: 80 MB."""
_SHRINKAGE = 0.2
"""The least share of a covariance that is replaced by a sphere, since its smallest directions are mostly chance."""
_LEAST_VARIANCE = 1e-2
"""Of the features' own, which is 1. It keeps a covariance invertible when all samples of each class are alike."""
_PRIOR_SAMPLES = 0.1
"""Imagined samples in each class, so that an empty class has a finite bias."""
_EMPTY_CLASS = 1e-3
"""Added to a class's size, so that an empty class has its mean at the centre."""
_ITERATIONS = 20
"""Of L-BFGS. The prior makes the problem so well conditioned that more change little."""


class Heads(NamedTuple):
    weight: torch.Tensor
    """(fold, class, feature)."""
    bias: torch.Tensor
    """(fold, class)."""

    def scores(self, features: torch.Tensor, folds: torch.Tensor, *musts: torch.Tensor) -> Beliefs:
        """Return the logits of each sample's likeliest classes, and of those in `musts`, less their largest."""
        count = self.bias.shape[1]
        values = features.new_empty(len(features), min(count, CANDIDATES))
        classes = torch.arange(values.shape[1], device=values.device).repeat(len(values), 1)
        for fold in range(FOLDS):
            for rows in (folds == fold).nonzero()[:, 0].split(_MOST_LOGITS // count):
                logits = torch.addmm(self.bias[fold], features[rows], self.weight[fold].T)
                if count > CANDIDATES:
                    classes[rows] = _candidates(logits, [labels[rows] for labels in musts])
                    logits = logits.gather(1, classes[rows])
                values[rows] = logits - logits.amax(1, keepdim=True)
        return Beliefs(classes, values)


def _candidates(logits: torch.Tensor, musts: list[torch.Tensor]) -> torch.Tensor:
    ranking = logits.clone()
    for labels in musts:
        known = (labels != ABSENT).nonzero()[:, 0]
        ranking[known, labels[known]] = torch.inf
    return ranking.topk(CANDIDATES, sorted=False).indices


def fit_discriminants(features: torch.Tensor, folds: torch.Tensor, targets: Beliefs, count: int) -> Heads:
    """Linear discriminant analysis with a shrunk covariance. It has a closed form, and wrong labels hardly turn it."""
    width = features.shape[1]
    sizes = features.new_zeros(FOLDS, count)
    sums = features.new_zeros(FOLDS, count, width)
    squares = features.new_zeros(FOLDS, width, width)
    for fold in range(FOLDS):
        own = features[folds == fold]
        beliefs = targets.rows(folds == fold)
        sizes[fold] = beliefs.totals(count)
        squares[fold] = own.T @ own
        for classes, values in zip(beliefs.classes.T, beliefs.values.T, strict=True):
            sums[fold].index_add_(0, classes, own * values[:, None])

    shrinkage = max(_SHRINKAGE, width / (width + len(features)))
    heads = Heads(torch.empty_like(sums), torch.empty_like(sizes))
    other_folds = [moment.sum(0) - moment for moment in (sizes, sums, squares)]
    for fold, (size, total, square) in enumerate(zip(*other_folds, strict=True)):
        means = total / (size[:, None] + _EMPTY_CLASS)
        covariance = (square - means.T @ total) / size.sum().clamp(min=1)
        heads.weight[fold] = torch.linalg.solve(_shrink(covariance, shrinkage), means.T).T
        heads.bias[fold] = (size + _PRIOR_SAMPLES).log() - (heads.weight[fold] * means).sum(1) / 2
    return heads


def _shrink(covariance: torch.Tensor, share: float) -> torch.Tensor:
    """Return the covariance with a share of it replaced by a sphere of the same mean variance."""
    shrunk = (1 - share) * covariance
    variance = shrunk.trace() / len(shrunk) / (1 - share)
    shrunk.diagonal().add_(share * variance.clamp(min=_LEAST_VARIANCE))
    return shrunk


def fit_softmax(features: torch.Tensor, folds: torch.Tensor, targets: Beliefs, count: int) -> Heads:
    """Logistic regression under a Gaussian prior. All folds share each matrix product."""
    samples = len(features)
    wanted = targets.dense(count)[:, None]
    is_seen = folds[:, None] != torch.arange(FOLDS, device=folds.device)
    shares = is_seen[:, :, None] / samples
    weight = features.new_zeros(FOLDS * count, features.shape[1])
    bias = (wanted.mean(0) + _PRIOR_SAMPLES / samples).log().repeat(FOLDS, 1)
    decay = samples**-0.5

    def objective() -> torch.Tensor:
        """Return the loss, and set its gradients: that of a logit is the probability less the target."""
        log_p = torch.addmm(bias.flatten(), features, weight.T).view(samples, FOLDS, count).log_softmax(2)
        loss = decay * weight.square().sum() - ((log_p * wanted).sum(2, keepdim=True) * shares).sum()
        errors = log_p.exp_().sub_(wanted).mul_(shares)
        weight.grad = torch.addmm(weight, errors.flatten(1).T, features, beta=2 * decay)
        bias.grad = errors.sum(0)
        return loss

    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
    optimizer.step(objective)
    return Heads(weight.detach().view(FOLDS, count, -1), bias.detach())
