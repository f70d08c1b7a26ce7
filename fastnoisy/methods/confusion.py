"""The confusion matrix T[true, given] = P(given | true), counted from the samples that have both labels."""

import numpy as np
import torch

from fastnoisy.errors import FastnoisyError
from fastnoisy.models.confusion import Confusion
from fastnoisy.shards.labels import Labels

_PRIOR_STRENGTHS = 2.0 ** np.arange(10)
"""The candidates for a row's pseudo-counts: from 1, which leaves the counts nearly as they are, to 512."""


def check_pairs(method: str, labels: Labels) -> None:
    """Fail unless some samples have both a given and a verified label, from which T can be counted."""
    if not len(labels.without_reviewed().with_both()):
        raise FastnoisyError(
            f"The method {method} needs training samples with both a given and a verified label, other than reviewed "
            "suspects, and there are none. Fill in a `true_label` column, shard with --noise and --verified-fraction, "
            "or use --method auto."
        )


def estimate_confusion(labels: Labels, classes: int) -> Confusion:
    """Count T from the samples with both labels, smoothed by a Dirichlet prior of symmetric noise. It is on the CPU.

    The prior's strength maximises the leave-one-out likelihood. So a dozen samples per class are enough to show real
    confusions, while chance patterns, which would bias every target, are smoothed away.
    """
    both = labels.without_reviewed().with_both()
    true = torch.from_numpy(labels.verified[both]).long()
    given = torch.from_numpy(labels.given[both]).long()
    noise = (int((true != given).sum()) + 1) / (len(both) + 2)  # Laplace's rule, so the rate is never 0 or 1
    prior = Confusion.symmetric(classes, noise, true.device)
    counts = Confusion.counted(true, given, torch.ones(len(both), dtype=torch.float64), classes)
    # Leave-one-out: each sample is predicted from its cell's count and its row's, without itself.
    others = counts.at(true, given) - 1
    row_others = (counts.diagonal + counts.wrong())[true] - 1
    expected = prior.at(true, given)
    strength = max(_PRIOR_STRENGTHS.tolist(), key=lambda s: ((others + s * expected) / (row_others + s)).log().sum())
    return (counts + prior.scaled(strength)).normalised()
