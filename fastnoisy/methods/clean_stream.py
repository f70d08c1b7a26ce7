"""How much the stream of verified samples counts beside the main stream."""

from dataclasses import replace

import torch

from fastnoisy.loading.batches import Batch
from fastnoisy.settings import Settings
from fastnoisy.shards.labels import Labels

_WORTH = 3
"""A verified label counts as this many further given ones. At 40% noise, it carries about that much information."""
_AMPLE_FOR_EACH_CLASS = 1000
"""So many verified samples can carry half of the loss. Clothing1M, where the papers do that, has 3,400."""


def clean_weight(labels: Labels, clean: int, samples: int, classes: int) -> float:
    """Return the weight of the mean loss of `clean` verified samples, against that of all `samples`. It is up to 1.

    The papers give both the same weight. A few hundred verified samples are then memorised, and cost several points.
    """
    if labels.holds_out_by_id:  # a run of a released format goes on as it began
        return 1.0
    return min(max(_WORTH * clean / samples, clean / (_AMPLE_FOR_EACH_CLASS * classes)), 1.0)


def clean_ratio(settings: Settings, weight: float) -> float:
    """Return the clean stream's images for each one of the main stream. A light stream needs few."""
    return settings.clean_ratio if weight == 1 else min(settings.clean_ratio, weight)


def with_clean_weight(batch: Batch, weight: float) -> Batch:
    """Return the batch with the weights of its second stream, if it has one, multiplied by `weight`."""
    if weight == 1 or len(batch.rows) == 1:
        return batch
    main, clean = batch.weights.split(list(batch.rows))
    return replace(batch, weights=torch.cat([main, weight * clean]))
