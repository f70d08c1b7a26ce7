"""The label posterior P(true | image, given), from features. It is the audit's ranking, and the target of `auto`.

Start at `model`, which runs these steps:

    folds        which samples are fitted, and the fold of each
    space        features -> centred, normalised points
    selection    which rounds are run, and which is kept
      rounds       one round of self-training:
        targets      a class and a weight for each sample
        evidence     out-of-fold scores, from `heads` and `neighbours`, which large data seeks in `districts`
        calibration  EM for P(true | image) and, with `confusion`, for T[true, given]
      junk         the first suspects of being in no class
    trust        how much a given label counts against the image

`probabilities` runs the calibration on a user's own classifier, and `linear_head` fits one head to a posterior.
"""

from fastnoisy.posterior.beliefs import Beliefs
from fastnoisy.posterior.folds import Samples, choose_fitted, most_fitted
from fastnoisy.posterior.linear_head import fit_linear_head
from fastnoisy.posterior.model import LabelModel, PooledModel, fit_label_model, fit_pooled
from fastnoisy.posterior.probabilities import fit_probability_model
from fastnoisy.shards.format import MAX_CLASSES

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
    "most_fitted",
]
