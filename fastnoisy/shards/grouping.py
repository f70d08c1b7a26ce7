"""Putting the copies of an image into one group, and finding the samples that would put a group on two sides.

A group's number is the least digest of its first members, so it does not depend on their order. An append changes no
sample's group, and so no group's side: an image that resembles two groups joins one, and stays out of training.
"""

import numpy as np
import pyarrow as pa

from fastnoisy.shards.copy_search import copy_pairs
from fastnoisy.shards.format import LEFT_OUT, TEST, TRAIN, VAL

NO_GROUP = -1


def find_groups(
    digests: np.ndarray, fingerprints: pa.ChunkedArray, settled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's group, and the pairs of ids that are copies in different groups, one of them new.

    `settled` has the groups of the first samples, which stay as they are.
    """
    numbers, firsts, images = np.unique(digests, return_index=True, return_inverse=True)
    pairs = copy_pairs(fingerprints, firsts)
    pairs = pairs[(firsts[pairs] >= len(settled)).any(1)]
    groups = np.full(len(numbers), NO_GROUP)
    groups[images[: len(settled)]] = settled
    _spread(groups, pairs)
    is_new = groups == NO_GROUP
    groups[is_new] = numbers[components(len(numbers), pairs[is_new[pairs[:, 0]]])][is_new]
    return groups[images], firsts[pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]]


def join_groups(
    copies: np.ndarray, user_groups: np.ndarray, is_in_split: np.ndarray, settled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Join the groups of copies with the user's. Return the groups, and the new ids that link two, each with the other.

    A sample in no split links nothing. `settled` has the groups of the first samples, which stay as they are.
    """
    has_user_group = is_in_split & (user_groups != NO_GROUP)
    pairs = np.concatenate([_with_firsts(copies, is_in_split), _with_firsts(user_groups, has_user_group)])
    pairs = pairs[pairs[:, 0] >= len(settled)]
    groups = np.concatenate([settled, np.full(len(copies) - len(settled), NO_GROUP)])
    _spread(groups, pairs)
    is_new = groups == NO_GROUP
    roots = components(len(copies), pairs[is_new[pairs[:, 0]]])
    least = copies.copy()
    np.minimum.at(least, roots, copies)
    groups[is_new] = least[roots[is_new]]
    return groups, pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]


def _with_firsts(numbers: np.ndarray, takes_part: np.ndarray) -> np.ndarray:
    """Pair each id that takes part with the first one that has its number."""
    ids = np.flatnonzero(takes_part)
    _, firsts, members = np.unique(numbers[ids], return_index=True, return_inverse=True)
    return np.stack([ids, ids[firsts][members]], 1)


def _spread(groups: np.ndarray, pairs: np.ndarray) -> None:
    """Give each image without a group that of the nearest one along the pairs that has a group."""
    takers, givers = np.concatenate([pairs, pairs[:, ::-1]]).T
    while (reached := (groups[takers] == NO_GROUP) & (groups[givers] != NO_GROUP)).any():
        np.maximum.at(groups, takers[reached], groups[givers[reached]])
        is_open = groups[takers] == NO_GROUP
        takers, givers = takers[is_open], givers[is_open]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the least node that each node is connected to. Importing SciPy's would take longer than small jobs do."""
    roots = np.arange(count)
    while len(pairs := pairs[pairs[:, 0] != pairs[:, 1]]):
        np.minimum.at(roots, pairs.max(1), pairs.min(1))
        while ((above := roots[roots]) != roots).any():
            roots = above
        pairs = roots[pairs]
    return roots


def find_leaks(split: np.ndarray, groups: np.ndarray, bridges: np.ndarray, first_new: int) -> dict[int, int]:
    """Return the ids that must leave their split, each with the id of a copy that stays. Test beats val beats train.

    Two samples that were both there before `first_new` are left alone: --keep-leaks has put them there.
    """
    is_new = np.arange(len(split)) >= first_new
    leaks: dict[int, int] = {}
    for winner in (VAL, TEST):
        for winners, losers in ((is_new, True), (~is_new, is_new)):
            staying = (split == winner) & winners
            twins = dict(zip(groups[staying].tolist(), np.flatnonzero(staying).tolist(), strict=True))
            for own, other in np.concatenate([bridges, bridges[:, ::-1]]).tolist():
                if staying[own] and is_new[own]:
                    twins.setdefault(int(groups[other]), own)
            leaving = (split != LEFT_OUT) & (split < winner) & losers & np.isin(groups, list(twins))
            leaks |= {sample: twins[groups[sample]] for sample in np.flatnonzero(leaving).tolist()}
    return leaks


def find_bridging(split: np.ndarray, digests: np.ndarray, bridges: np.ndarray, first_new: int) -> dict[int, int]:
    """Return the new training ids that are copies of an image in another group, each with that image's id."""
    pairs = np.concatenate([bridges, bridges[:, ::-1]]).tolist()
    twins = {int(digests[own]): other for own, other in pairs if own >= first_new}
    ids = np.flatnonzero((split == TRAIN) & np.isin(digests, list(twins)))
    return {sample: twins[digests[sample]] for sample in ids.tolist()}
