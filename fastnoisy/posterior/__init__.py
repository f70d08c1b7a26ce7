"""The label posterior P(true | image, given), from features. It is the audit's ranking, and the target of `auto`.

Start at `model`, which runs these steps:

    folds        which samples are fitted, and which head may judge each
    heads        P(true | image), from linear heads on the features
    confusion    T[true, given], and Bayes' rule with it
    calibration  EM for the heads' temperature and T
    trust        how much a given label counts against the image
"""

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import Samples, choose_fitted
from fastnoisy.posterior.linear_head import fit_linear_head
from fastnoisy.posterior.model import MAX_CLASSES, LabelModel, fit_label_model
from fastnoisy.posterior.pooling import PooledModel, fit_pooled
from fastnoisy.posterior.probabilities import fit_probability_model

__all__ = [
    "MAX_CLASSES",
    "Beliefs",
    "LabelModel",
    "PooledModel",
    "Samples",
    "choose_fitted",
    "fit_label_model",
    "fit_linear_head",
    "fit_pooled",
    "fit_probability_model",
]
