"""--val-fraction and --test-fraction: moving whole groups from a source's train split to val and test.

A shard holds one split, and copies must share one, so the images are surveyed for copies before any is stored.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError
from fastnoisy.settings import ShardSettings
from fastnoisy.shards.catalogue import Catalogue
from fastnoisy.shards.format import ABSENT, JOINED_GROUP_COLUMN, LEFT_OUT, SPLITS, TEST, TRAIN, VAL
from fastnoisy.shards.grouping import find_groups, join_groups
from fastnoisy.shards.sides import draw_balanced, lots
from fastnoisy.shards.sources.listing import Listing
from fastnoisy.storage.spilling import as_array

_MOST_OFF = 2
"""The factor by which a split may differ from its fraction. An append makes up for a shortfall at this rate at most."""


def fractions_of(settings: ShardSettings) -> dict[int, float]:
    """Return the splits that are drawn, test first."""
    asked = {TEST: settings.test_fraction, VAL: settings.val_fraction}
    return {split: fraction for split, fraction in asked.items() if fraction is not None}


def keep_drawn_splits(listing: Listing, catalogue: Catalogue) -> Listing:
    """Put the rows that an earlier call drew for val or test there again, since their source still says train."""
    if not (drawn := list(fractions_of(catalogue.settings))):
        return listing
    known = catalogue.splits_of(listing)
    return replace(listing, split=np.where((listing.split == TRAIN) & np.isin(known, drawn), known, listing.split))


def draw_splits(listing: Listing, catalogue: Catalogue, survey: pa.Table) -> Listing:
    """Return the listing with its new rows' splits. `survey` has the usable images among them."""
    rows = as_array(survey["row"])
    if not len(rows):
        return listing
    old = catalogue.index
    split = np.concatenate([old["split"].to_numpy(), listing.split[rows]])
    given, verified = (
        np.concatenate([old[name].fill_null(ABSENT).to_numpy(), getattr(listing, name)[rows]])
        for name in ("given", "verified")
    )
    groups, is_bridge = _groups(listing, catalogue, survey, split)
    is_new = np.arange(len(split)) >= len(old)
    is_movable = is_new & (split == TRAIN) & ~is_bridge
    is_free = ~np.isin(groups, groups[~is_movable])
    fractions = fractions_of(catalogue.settings)
    for side in fractions:  # a known group's new samples follow it
        split[is_movable & (split == TRAIN) & np.isin(groups, groups[~is_new & (split == side)])] = side

    classes = np.where(verified != ABSENT, verified, given)
    strata = 2 * classes + (verified != ABSENT)
    # Only labelled samples count, since the others cannot be scored. They move if their group does.
    counted = (classes >= 0) & (split != LEFT_OUT)
    for side, fraction in fractions.items():
        present = int((counted & (split == side)).sum())
        wanted = min(fraction * counted.sum() - present, _MOST_OFF * fraction * (counted & is_new).sum())
        count = max(round(wanted), int(fraction > 0 and not present))
        pool = np.flatnonzero(counted & is_new & (split == TRAIN))
        if count <= 0 or not len(pool):
            continue
        in_train = counted & (split == TRAIN)
        needed = _last_of_their_classes(groups[in_train], classes[in_train], is_free[in_train])
        is_eligible = is_free[pool] & ~np.isin(groups[pool], needed)
        drawn = draw_balanced(groups[pool], strata[pool], count, is_eligible, catalogue.settings.seed, SPLITS[side])
        split[np.isin(groups, drawn)] = side
        if not len(old):
            _check_size(side, present + count, int((counted & (split == side)).sum()), groups[counted])
    return _moved(listing, rows, split[is_new])


def _groups(
    listing: Listing, catalogue: Catalogue, survey: pa.Table, split: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups of the old and the surveyed samples, and which samples would join two that are settled."""
    old = catalogue.index
    digests = np.concatenate([old["digest"].to_numpy(), as_array(survey["digest"])])
    fingerprints = pa.chunked_array([*old["fingerprint"].chunks, *survey["fingerprint"].chunks])
    groups, bridges = find_groups(digests, fingerprints, old["group"][: catalogue.grouped].to_numpy())
    is_bridge = np.isin(digests, digests[bridges])
    if (user_groups := catalogue.user_groups(listing, as_array(survey["row"]))) is not None:
        settled = old[JOINED_GROUP_COLUMN].to_numpy() if len(old) else np.empty(0, np.int64)
        groups, bridges = join_groups(groups, user_groups, split != LEFT_OUT, settled)
        is_bridge[bridges[:, 0]] = True
    return groups, is_bridge


def _last_of_their_classes(groups: np.ndarray, classes: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Return the groups that must stay for every class to be trained on: its largest, unless another stays anyway."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.lexsort((lots(groups, "stays"), -sizes[members], is_free, classes))
    return groups[order[np.unique(classes[order], return_index=True)[1]]]


def _check_size(side: int, wanted: int, size: int, groups: np.ndarray) -> None:
    if not wanted / _MOST_OFF <= size <= wanted * _MOST_OFF:
        sizes = np.unique(groups, return_counts=True)[1]
        raise FastnoisyError(
            f"--{SPLITS[side]}-fraction asks for {wanted:,} of {len(groups):,} labelled samples, and whole groups give "
            f"{size:,}. There are {len(sizes):,} groups, with {sizes.max():,} samples in the largest, and each class "
            "must stay in train. An image that several groups have makes them one. Choose another fraction or a finer "
            "--group-column, or set rare classes aside with --min-class-size."
        )


def _moved(listing: Listing, rows: np.ndarray, splits: np.ndarray) -> Listing:
    """Only training is kept from the truth, so outside train an oracle label is a verified one."""
    split = listing.split.copy()
    split[rows] = splits
    is_hidden = split == TRAIN
    return replace(
        listing,
        split=split,
        verified=np.where(is_hidden | (listing.verified != ABSENT), listing.verified, listing.oracle),
        oracle=np.where(is_hidden, listing.oracle, ABSENT),
    )
