"""Counting a label version's samples, by split and by class."""

from typing import Any

import numpy as np

from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, SPLITS


def count_samples(dataset: Dataset) -> dict[str, Any]:
    """Count each split that has samples. Unlabelled and junk ones are listed only if the data set has any."""
    labels = dataset.labels
    has_given = labels.given != ABSENT
    has_verified = labels.verified != ABSENT
    kinds = {"given": has_given, "verified": has_verified, "both": has_given & has_verified}
    kinds |= {
        state: flags for state, flags in (("unlabelled", labels.unlabelled), ("junk", labels.junk)) if flags.any()
    }
    best = labels.best()
    splits = {}
    class_counts = {}
    for name in SPLITS:
        if len(ids := dataset.split(name)):
            splits[name] = {"samples": len(ids)} | {kind: int(flags[ids].sum()) for kind, flags in kinds.items()}
            class_counts[name] = np.bincount(best[dataset.labelled(name)], minlength=len(dataset.classes)).tolist()
    return {
        "classes": dataset.classes,
        "label_version": dataset.label_version,
        "splits": splits,
        "class_counts": class_counts,
        "dropped": len(dataset.labelling.dropped),
    }
