"""The lists in which a reviewer meets the samples."""

from typing import NamedTuple

import numpy as np

from fastnoisy.auditing.findings import Findings
from fastnoisy.randomness import shuffled
from fastnoisy.shards.format import ABSENT

_SURE_FROM = 0.9
"""The probability of the likeliest answer from which a glance is enough."""
RANDOM_SAMPLES = 200
"""They give the noise rate to within 7 points."""


class Queue(NamedTuple):
    title: str
    state: str
    """The state of the samples that it shows at first. If it is "open", the queue's count falls with each decision."""
    note: str


QUEUES = {
    "sure": Queue(
        "Sure errors", "open", "Grouped by confusion. Select a group, unselect the exceptions, and decide in one go."
    ),
    "unsure": Queue("Worth your time", "open", "The audit is unsure of these, so your decisions teach it the most."),
    "suspects": Queue("All suspects", "open", "Every wrong label and all junk that the audit flags, likeliest first."),
    "duplicates": Queue("Duplicates", "any", "Groups that span splits or labels come first. Test leads each group."),
    "random": Queue("Random sample", "open", "Decide on these in order, to measure the noise without the model."),
    "all": Queue("All", "any", "The whole split, the most suspect first."),
    "decided": Queue("Decided", "any", "The decisions that are not yet in a label version, the newest first."),
}


def build_queues(findings: Findings) -> dict[str, np.ndarray]:
    """Return the ids in each queue but "decided", which the store of decisions knows."""
    everything = _descending(np.flatnonzero(findings.is_audited | (findings.group != ABSENT)), findings.error)
    suspects = everything[findings.has("wrong_label", "junk")[everything]]
    is_sure = findings.certainty >= _SURE_FROM
    with_given = np.flatnonzero(findings.is_audited & (findings.given != ABSENT))
    return {
        "sure": _by_confusion(findings, suspects[is_sure[suspects]]),
        "unsure": _descending(np.flatnonzero(findings.is_open & ~is_sure), findings.review_value),
        "suspects": suspects,
        "duplicates": _by_duplicate_group(findings),
        "random": shuffled(with_given, "random review")[:RANDOM_SAMPLES],  # a refit leaves it as it is
        "all": everything,
    }


def _descending(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    return ids[np.argsort(-values[ids], kind="stable")]


def _by_confusion(findings: Findings, ids: np.ndarray) -> np.ndarray:
    """Put the commonest confusion first."""
    confusions = findings.given[ids].astype(np.int64) * len(findings.names) + findings.suggested[ids]
    _, inverse, sizes = np.unique(confusions, return_inverse=True, return_counts=True)
    return ids[np.lexsort((inverse, -sizes[inverse]))]


def _by_duplicate_group(findings: Findings) -> np.ndarray:
    """Within a group, the first is the one to keep: test before val before train, then a label that is surely right."""
    ids = np.flatnonzero(findings.group != ABSENT)
    keys = (
        ~findings.has("cross_split_duplicate"),
        ~findings.has("conflicting_duplicate"),
        findings.group,
        -findings.split,
        findings.is_open,
        findings.error,
    )
    return ids[np.lexsort([key[ids] for key in reversed(keys)])]
