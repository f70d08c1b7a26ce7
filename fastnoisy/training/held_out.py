"""Taking val from train, for a data set that has none. Each call of `shard` draws from the groups that it began.

Val has a few thousand samples, so of large data a lottery first picks the groups to draw from.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastnoisy.distributed.workers import ranks_on_node
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, TRAIN
from fastnoisy.shards.labels import Labels
from fastnoisy.shards.sides import LARGEST_GROUP_SHARE, draw_balanced, draw_groups, lots
from fastnoisy.storage.arrays import by_value, count_where
from fastnoisy.storage.room import require_memory

_MOST_HELD_OUT = 5000
_FEWEST_VERIFIED_HELD_OUT = 20
POOL = 200_000
"""About this many labelled samples win the lottery, and as many verified ones: 40 for each that is held out."""
_BYTES_TO_SORT = 100
"""For each sample, where all are sorted by group: a dozen arrays of 8 bytes."""


class _Call(NamedTuple):
    """What a call of `shard` brought to train, and the chance of a group in its lottery."""

    labelled: int
    verified: int
    chance: float
    verified_chance: float


def hold_out(dataset: Dataset, labels: Labels, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ids of val, and of all that leave train with them. `labels` are the index's own."""
    split = dataset.column("split")
    calls = _count_calls(dataset, labels, split)
    if dataset.has_user_groups:
        require_memory_to_sort(dataset, "Holding out by --group-column", "Shard it with --val-fraction")
        ids, groups = np.arange(len(dataset)), dataset.groups
    else:
        ids, groups = dataset.members("groups", _winners(dataset, labels, calls, seed))
    is_train = split[ids] <= TRAIN
    ids, groups = ids[is_train], groups[is_train]
    drawn = _draw_val(dataset, ids, groups, labels, calls, seed)
    val = np.sort(ids[drawn])
    return val[dataset.is_labelled("train")(val)], ids[np.isin(groups, groups[drawn])]


def require_memory_to_sort(dataset: Dataset, work: str, remedy: str) -> None:
    require_memory(_BYTES_TO_SORT * len(dataset), ranks_on_node(), f"{work} on {len(dataset):,} samples", remedy)


def arrivals(dataset: Dataset, ids: np.ndarray, groups: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each call's number, and the places in the sorted `ids` of its samples in the groups that it began."""
    calls = np.searchsorted(dataset.sizes, ids, side="right")
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    places = np.flatnonzero(calls == calls[firsts][members])
    return [(call, places[own]) for call, own in by_value(calls[places])]


def _count_calls(dataset: Dataset, labels: Labels, split: np.ndarray) -> list[_Call]:
    """A chance follows from the calls so far, so no append changes it. A user's groups may be too few for lots."""

    def count(start: int, end: int, *columns: np.ndarray) -> int:
        def has_label(rows: slice) -> np.ndarray:
            is_train = split[start:end][rows] <= TRAIN
            return is_train & np.logical_or.reduce([column[start:end][rows] != ABSENT for column in columns])

        return count_where(end - start, has_label)

    def chance(samples: int) -> float:
        return 1.0 if dataset.has_user_groups or samples <= POOL else POOL / samples

    calls = []
    all_labelled = all_verified = 0
    for start, end in pairwise([0, *dataset.sizes]):
        labelled = count(start, end, labels.given, labels.verified)
        verified = count(start, end, labels.verified)
        all_labelled += labelled
        all_verified += verified
        calls.append(_Call(labelled, verified, chance(all_labelled), chance(all_verified)))
    return calls


def _winners(dataset: Dataset, labels: Labels, calls: list[_Call], seed: int) -> np.ndarray:
    """Return the groups in which a labelled sample wins its call's lottery."""
    chances = np.array([[call.chance, call.verified_chance] for call in calls])
    winners = []
    for start, groups in dataset.scan("groups"):
        rows = slice(start, start + len(groups))
        first, last = np.searchsorted(dataset.sizes, [rows.start, rows.stop - 1], side="right")
        call = first if first == last else np.searchsorted(dataset.sizes, np.arange(rows.start, rows.stop), "right")
        chance = np.where(labels.verified[rows] != ABSENT, chances[call, 1], chances[call, 0])
        places = np.flatnonzero(lots(groups, seed, "pool") < chance)
        winners.append(groups[places[labels.best(start + places) != ABSENT]])
    return np.concatenate(winners)


def _draw_val(
    dataset: Dataset, ids: np.ndarray, groups: np.ndarray, labels: Labels, calls: list[_Call], seed: int
) -> np.ndarray:
    """Return val's places in `ids`. An append adds to it only where it has less than half of what the data merits."""
    val = np.empty(0, np.int64)
    best = labels.best(ids)
    is_verified = labels.verified[ids] != ABSENT
    arrived_in = dict(arrivals(dataset, ids, groups))
    samples = verified = 0
    for number, call in enumerate(calls):
        arrived = arrived_in.get(number, val[:0])
        labelled = arrived[best[arrived] != ABSENT]
        if call.chance == 1:  # all are at hand, so the copies of earlier calls' images can be left out of the counts
            call = call._replace(labelled=len(labelled), verified=int(is_verified[labelled].sum()))
        samples += call.labelled
        verified += call.verified
        wants_verified, wanted = _val_size(samples, verified, len(dataset.manifest["classes"]))
        pool, present = (part[is_verified[part] == wants_verified] for part in (labelled, val))
        pool = pool[lots(groups[pool], seed, "pool") < (call.verified_chance if wants_verified else call.chance)]
        if len(pool) and len(present) < wanted / 2:
            count = min(wanted - len(present), _val_size(call.labelled, call.verified, 0)[1])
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
