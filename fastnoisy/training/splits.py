"""Which samples a run trains on, and which it selects its model on.

Groups get their sides when they arrive, from the labels that they came with. So no review or later append moves one.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.randomness import stratified
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, TRAIN
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sides import draw_balanced, draw_groups
from fastnoisy.storage.arrays import count_where, difference
from fastnoisy.training.held_out import arrivals, hold_out, require_memory_to_sort

_LAST_FORMAT_BY_ID = 2
"""Of runs and of data sets alike."""


@dataclass(frozen=True)
class Splits:
    train: np.ndarray
    """With the unlabelled and the junk samples."""
    val: np.ndarray
    """Labelled samples only."""
    held_out: bool
    """The data set has no labelled val sample, so `val` was taken from train."""
    by_group: bool = True

    def training_labels(self, dataset: Dataset) -> Labels:
        """Return what the method may see. A run that divides by id does so within its method too."""
        return replace(dataset.labels.only(self.train), holds_out_by_id=not self.by_group)

    def trained_digests(self, dataset: Dataset) -> np.ndarray:
        return np.unique(dataset.digests[self.train])

    def val_digests(self, dataset: Dataset) -> np.ndarray:
        return np.unique(dataset.digests[self.val])


def choose_splits(dataset: Dataset, settings: Settings, run_version: int | None = None) -> Splits:
    """Divide as a run that started at this format version does. Unset, it is that of the data set's own release."""
    train = dataset.split("train")
    val = dataset.labelled("val")
    if len(train) < 1 + (not len(val)):
        raise FastnoisyError(
            f"The train split of {dataset.folder} has {len(train)} samples. "
            "Mark more rows or folders of the source as train, and shard it again."
        )
    if not count_where(len(dataset), dataset.is_labelled("train")):
        raise FastnoisyError(
            f"None of the {len(train)} training samples of {dataset.folder} has a class. "
            "Label some with `fastnoisy relabel`, or append labelled images."
        )
    if (run_version or dataset.manifest["format_version"]) <= _LAST_FORMAT_BY_ID:
        return _splits_by_id(dataset, settings)
    held_out = not len(val)
    if not held_out and settings.train_fraction == 1:
        return Splits(train, val, held_out)

    # The index's own labels and class numbers, which no label version changes.
    labels = Labels(dataset.column("given"), dataset.column("verified"))
    leaving = np.empty(0, np.int64)
    if held_out:
        val, leaving = hold_out(dataset, labels, settings.seed)
        train = difference(train, leaving)
    if settings.train_fraction < 1:
        train = _keep_share(dataset, train, leaving, labels, settings)
    if not (len(train) and len(val)):
        raise FastnoisyError(
            f"{dataset.folder} has too few different training images: {len(train)} are left for training and "
            f"{len(val)} for val, since copies stay on one side. Add images, or a val split."
        )
    return Splits(train, val, held_out)


def _keep_share(
    dataset: Dataset, train: np.ndarray, held_out: np.ndarray, labels: Labels, settings: Settings
) -> np.ndarray:
    """Return the ids of `train` that --train-fraction keeps."""
    require_memory_to_sort(dataset, "--train-fraction", "Leave it out, or shard a part of the source")
    groups = dataset.groups
    strata = _strata(labels, len(dataset.manifest["classes"]))
    everyone = np.flatnonzero(dataset.column("split") <= TRAIN)
    kept = []
    for _, places in arrivals(dataset, everyone, groups[everyone]):
        ids = np.setdiff1d(everyone[places], held_out, assume_unique=True)
        kept.append(_draw_share(dataset, ids, strata[ids], settings))
    return train[np.isin(groups[train], np.concatenate(kept))]


def _draw_share(dataset: Dataset, ids: np.ndarray, strata: np.ndarray, settings: Settings) -> np.ndarray:
    groups = dataset.groups[ids]
    if not dataset.has_user_groups:
        return draw_groups(groups, strata, settings.train_fraction, settings.seed, "fraction")
    count = settings.train_fraction * len(ids)
    return draw_balanced(groups, strata, count, np.ones(len(ids), bool), settings.seed, "fraction")


def _strata(labels: Labels, classes: int) -> np.ndarray:
    return labels.best() + classes * (labels.verified != ABSENT)


def _splits_by_id(dataset: Dataset, settings: Settings) -> Splits:
    """The division that runs of format versions 1 and 2 were started on. It must never change."""
    train = dataset.split("train")
    val = dataset.labelled("val")
    best = dataset.labels.best()
    held_out = not len(val)
    if held_out:
        labelled = dataset.labelled("train")
        is_verified = dataset.labels.verified[labelled] != ABSENT
        pool = labelled[is_verified & ~dataset.labels.reviewed[labelled]]
        count = len(pool) // 5
        if count < max(20, len(dataset.classes)) and len(pool) < len(labelled) / 2:
            pool = labelled if is_verified.mean() >= 0.5 else labelled[~is_verified]
            count = len(labelled)
        count = max(1, min(count, len(labelled) // 10, 5000))
        val = stratified(pool, best[pool], count, settings.seed, "val")
        train = np.setdiff1d(train, val, assume_unique=True)
    if settings.train_fraction < 1:
        count = max(1, round(settings.train_fraction * len(train)))
        train = stratified(
            train, _strata(dataset.labels, len(dataset.classes))[train], count, settings.seed, "fraction"
        )
    return Splits(train, val, held_out, by_group=False)
