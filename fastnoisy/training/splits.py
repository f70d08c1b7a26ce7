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
from fastnoisy.shards.sides import LARGEST_GROUP_SHARE, draw_balanced, draw_groups

_MOST_HELD_OUT = 5000
_FEWEST_VERIFIED_HELD_OUT = 20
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
    if not len(dataset.labelled("train")):
        raise FastnoisyError(
            f"None of the {len(train)} training samples of {dataset.folder} has a class. "
            "Label some with `fastnoisy relabel`, or append labelled images."
        )
    if (run_version or dataset.manifest["format_version"]) <= _LAST_FORMAT_BY_ID:
        return _splits_by_id(dataset, settings)
    held_out = not len(val)
    if not held_out and settings.train_fraction == 1:
        return Splits(train, val, held_out)

    groups = dataset.groups
    # The index's own labels and class numbers, which no label version changes.
    labels = Labels(dataset.column("given"), dataset.column("verified"))
    arrivals = _arrivals(dataset)
    if held_out:
        drawn = _draw_val(dataset, arrivals, labels, settings.seed)
        val = np.intersect1d(drawn, dataset.labelled("train"), assume_unique=True)
        train, *arrivals = (ids[~np.isin(groups[ids], groups[drawn])] for ids in (train, *arrivals))
    if settings.train_fraction < 1:
        strata = _strata(labels, len(dataset.manifest["classes"]))
        kept = [_draw_share(dataset, ids, strata[ids], settings) for ids in arrivals]
        train = train[np.isin(groups[train], np.concatenate(kept))]
    if not (len(train) and len(val)):
        raise FastnoisyError(
            f"{dataset.folder} has too few different training images: {len(train)} are left for training and "
            f"{len(val)} for val, since copies stay on one side. Add images, or a val split."
        )
    return Splits(train, val, held_out)


def _arrivals(dataset: Dataset) -> list[np.ndarray]:
    """Return, for each call of `shard`, the training ids in the groups that it began, with any that left since."""
    ids = np.flatnonzero(dataset.column("split") <= TRAIN)
    calls = np.searchsorted(dataset.sizes, ids, side="right")
    _, firsts, groups = np.unique(dataset.groups[ids], return_index=True, return_inverse=True)
    is_first_call = calls == calls[firsts][groups]
    ids, calls = ids[is_first_call], calls[is_first_call]
    return np.split(ids, np.flatnonzero(np.diff(calls)) + 1)


def _draw_share(dataset: Dataset, ids: np.ndarray, strata: np.ndarray, settings: Settings) -> np.ndarray:
    groups = dataset.groups[ids]
    if not dataset.has_user_groups:
        return draw_groups(groups, strata, settings.train_fraction, settings.seed, "fraction")
    count = settings.train_fraction * len(ids)
    return draw_balanced(groups, strata, count, np.ones(len(ids), bool), settings.seed, "fraction")


def _draw_val(dataset: Dataset, arrivals: list[np.ndarray], labels: Labels, seed: int) -> np.ndarray:
    """An append adds to val, from its own new groups, only where val has less than half of what the data now merits."""
    val = np.empty(0, np.int64)
    groups = dataset.groups
    best = labels.best()
    is_verified = labels.verified != ABSENT
    samples = verified = 0
    for arrived in arrivals:
        ids = arrived[best[arrived] != ABSENT]
        samples += len(ids)
        verified += int(is_verified[ids].sum())
        wants_verified, wanted = _val_size(samples, verified, len(dataset.manifest["classes"]))
        pool, present = (part[is_verified[part] == wants_verified] for part in (ids, val))
        if len(pool) and len(present) < wanted / 2:
            count = min(wanted - len(present), _val_size(len(ids), int(is_verified[ids].sum()), 0)[1])
            if dataset.has_user_groups:
                drawn = _draw_user_groups(groups[pool], best[pool], count, groups[arrived], seed)
            else:
                _, members, sizes = np.unique(groups[pool], return_inverse=True, return_counts=True)
                pool = pool[sizes[members] <= max(LARGEST_GROUP_SHARE * count, np.median(sizes))]
                drawn = draw_groups(groups[pool], best[pool], count / len(pool), seed, "val")
            val = np.concatenate([val, pool[np.isin(groups[pool], drawn)]])
    return val


def _draw_user_groups(
    groups: np.ndarray, classes: np.ndarray, count: int, arrived: np.ndarray, seed: int
) -> np.ndarray:
    """Draw about `count` samples' groups. Their other samples leave train too, which should cost a tenth at most."""
    affordable = len(groups) * len(arrived) / np.isin(arrived, groups).sum() / 10
    drawn = draw_balanced(groups, classes, min(count, affordable), np.ones(len(groups), bool), seed, "val")
    if len(drawn):
        return drawn
    numbers, sizes = np.unique(groups, return_counts=True)
    return numbers[[sizes.argmin()]]  # every group is far larger than val should be


def _val_size(samples: int, verified: int, classes: int) -> tuple[bool, int]:
    """Return whether there are enough verified samples to hold out, and how many samples to hold out."""
    has_enough = verified // 5 >= max(_FEWEST_VERIFIED_HELD_OUT, classes) or verified >= samples / 2
    return has_enough, max(1, min(verified // 5 if has_enough else samples, samples // 10, _MOST_HELD_OUT))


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
