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
from fastnoisy.posterior.model import MAX_CLASSES, LabelModel, fit_label_model

__all__ = ["MAX_CLASSES", "Beliefs", "LabelModel", "Samples", "choose_fitted", "fit_label_model"]
