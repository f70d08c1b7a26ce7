"""One linear head on raw features, for a student to start from or for a teacher to be exported with."""

import torch

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import FOLDS
from fastnoisy.posterior.heads import fit_softmax
from fastnoisy.posterior.model import _standardize


@torch.no_grad()
def fit_linear_head(features: torch.Tensor, targets: Beliefs, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weight (class, feature) and the bias of a softmax head."""
    standard, centre, scale = _standardize(features)
    heads = fit_softmax(standard, torch.arange(len(standard), device=standard.device) % FOLDS, targets, classes)
    weight = heads.weight.mean(0) / scale
    return weight, heads.bias.mean(0) - weight @ centre
