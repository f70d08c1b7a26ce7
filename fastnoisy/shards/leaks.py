"""Giving the index its groups, and taking out of their splits the samples that would put one on two sides."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.console import say
from fastnoisy.shards.format import JOINED_GROUP_COLUMN, LEFT_OUT, SPLITS, TRAIN
from fastnoisy.shards.grouping import NO_GROUP, find_bridging, find_groups, find_leaks, join_groups
from fastnoisy.storage.spilling import as_array, take_cells

Cause = Literal["copy", "bridge", "group"]
_MESSAGES: dict[Cause, str] = {
    "copy": "{count} images leave {split}, since {others} has copies of them. --keep-leaks keeps them.",
    "group": "{count} images leave {split}, since {others} has images of their groups. --keep-leaks keeps them.",
    "bridge": "{count} new images stay out of train, since each would join two groups.",
}


class Leak(NamedTuple):
    path: str
    same_as: str
    left: str
    """The split."""
    cause: Cause = "copy"
    """What `same_as` is to it: a copy in val or test, one of its group there, or a link to a second group."""


def separate(
    index: pa.Table, first_new: int, user_groups: np.ndarray | None, *, keep_leaks: bool
) -> tuple[pa.Table, list[Leak]]:
    """Fill in the groups from `first_new` on, and take what leaks out of every split. Those samples keep their ids."""
    digests = as_array(index["digest"])
    split = index["split"].to_numpy().copy()
    leaks: list[Leak] = []

    def take_out(twins: dict[int, int], cause: Cause) -> None:
        ids = np.array(list(twins.items()), np.int64).reshape(-1, 2)
        ids = ids[split[ids[:, 0]] != LEFT_OUT]
        keys, others = (take_cells(index["key"], column).to_pylist() for column in ids.T)
        for key, other, left in zip(keys, others, split[ids[:, 0]].tolist(), strict=True):
            leaks.append(Leak(key, other, SPLITS[left], cause))
        split[ids[:, 0]] = LEFT_OUT

    copies, bridges = find_groups(digests, index["fingerprint"], index["group"][:first_new].to_numpy())
    columns = {"split": split, "group": copies}
    if not keep_leaks:
        take_out(find_leaks(split, copies, bridges, first_new), "copy")
        take_out(find_bridging(split, digests, bridges, first_new), "bridge")
    if user_groups is not None:
        if not keep_leaks:
            alone = NO_GROUP - np.arange(len(split))
            own = np.where(user_groups == NO_GROUP, alone, user_groups)
            take_out(find_leaks(split, own, np.empty((0, 2), np.int64), first_new), "group")
        settled = index[JOINED_GROUP_COLUMN][:first_new].to_numpy()
        columns[JOINED_GROUP_COLUMN], bridges = join_groups(copies, user_groups, split != LEFT_OUT, settled)
        if not keep_leaks:
            take_out(dict(bridges[split[bridges[:, 0]] == TRAIN].tolist()), "bridge")
    for name, column in columns.items():
        index = index.set_column(index.schema.get_field_index(name), name, pa.array(column))
    return index, leaks


def kept_out(index: pa.Table, leaked: list[tuple[str, int]]) -> list[Leak]:
    """Name the twins of the training images that never entered a shard, preferring test's."""
    digests = as_array(index["digest"])
    ids = np.flatnonzero(np.isin(digests, [twin for _, twin in leaked]))
    ids = ids[np.argsort(index["split"].to_numpy()[ids], kind="stable")]
    keys = dict(zip(digests[ids].tolist(), take_cells(index["key"], ids).to_pylist(), strict=True))
    return [Leak(key, keys[twin], "train") for key, twin in leaked]


def announce_leaks(leaks: list[Leak]) -> None:
    counts = Counter((leak.cause, leak.left) for leak in leaks)
    for cause, message in _MESSAGES.items():
        for split, others in (("train", "val or test"), ("val", "test")):
            if count := counts[cause, split]:
                say(message.format(count=count, split=split, others=others))
