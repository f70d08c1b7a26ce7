"""The confusion matrix T[true, given] = P(given | true)."""

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.posterior import MAX_CLASSES
from fastnoisy.shards.labels import Labels

_PRIOR_STRENGTHS = 2.0 ** np.arange(10)
"""The candidates for a row's pseudo-counts: from 1, which leaves the counts nearly as they are, to 512."""


def check_size(method: str, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise FastnoisyError(f"{method} takes up to {MAX_CLASSES} classes, not {classes}. Use --method dat or elr.")


def check_pairs(method: str, labels: Labels, classes: int) -> None:
    """Fail unless some samples have both a given and a verified label, from which T can be counted."""
    check_size(method, classes)
    if not len(labels.without_reviewed().with_both()):
        raise FastnoisyError(
            f"The method {method} needs training samples with both a given and a verified label, other than reviewed "
            "suspects, and there are none. Fill in a `true_label` column, shard with --noise and --verified-fraction, "
            "or use --method auto."
        )


def estimate_confusion(labels: Labels, classes: int) -> np.ndarray:
    """Count T from the samples with both labels, smoothed by a Dirichlet prior of symmetric noise.

    The prior's strength maximises the leave-one-out likelihood. So a dozen samples per class are enough to show real
    confusions, while chance patterns, which would bias every target, are smoothed away.
    """
    both = labels.without_reviewed().with_both()
    true, given = labels.verified[both], labels.given[both]
    noise = ((true != given).sum() + 1) / (len(both) + 2)  # Laplace's rule, so the rate is never 0 or 1
    prior = np.full((classes, classes), noise / (classes - 1))
    counts = np.zeros((classes, classes))
    np.fill_diagonal(prior, 1 - noise)
    np.add.at(counts, (true, given), 1)
    totals = counts.sum(1, keepdims=True)
    # Leave-one-out: each sample is predicted from its cell's count and its row's, without itself.
    others = counts[true, given] - 1
    row_others = totals[true, 0] - 1
    expected = prior[true, given]
    strength = max(_PRIOR_STRENGTHS, key=lambda s: np.log((others + s * expected) / (row_others + s)).sum())
    return (counts + strength * prior) / (totals + strength)
