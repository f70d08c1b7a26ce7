"""`fastnoisy classes`: merging, junking and adding classes, as a new label version."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards import versions
from fastnoisy.shards.class_names import NO_CHANGES, ClassChanges, merge_texts, parse_merges, spelt
from fastnoisy.shards.counts import count_samples
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import read_manifest
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.urls import PathLike, locate


def classes(
    data: PathLike,
    *,
    merge: Mapping[str, str] | Iterable[str] = (),
    junk: Iterable[str] = (),
    add: Iterable[str] = (),
    undo: bool = False,
) -> dict[str, Any]:
    """Change the classes in a new label version, or go back one version. Return the classes and their counts.

    `merge` is {"OLD": "NEW"} or ["OLD=NEW"]. The images of a class in `junk` are then in no class.
    """
    folder = locate(data)
    read_manifest(folder)
    merge = merge_texts(merge)
    junk, add = ([names] if isinstance(names, str) else list(names) for names in (junk, add))
    if undo and (merge or junk or add):
        raise FastnoisyError("--undo goes back one version and changes nothing else. Give it alone.")
    if undo or merge or junk or add:
        with exclusive(folder):
            if undo:
                versions.undo(folder)
            else:
                _change(Dataset(folder), merge, junk, add)
    return count_samples(Dataset(folder))


def _change(dataset: Dataset, merge: Iterable[str], junk: list[str], add: list[str]) -> None:
    """Changes that are in force already are passed over, so that a script can be run again."""
    known = dict.fromkeys(dataset.classes)
    follow = dataset.labelling.names.follow
    merges = parse_merges(merge, known)
    changes = ClassChanges(
        merged={old: new for old, new in merges.items() if follow(old) == old or follow(old) != follow(new)},
        junked=[name for name in dict.fromkeys(spelt(name, known) for name in junk) if follow(name) is not None],
        added=[name for name in dict.fromkeys(spelt(name, known) for name in add) if name not in known],
    )
    if changes == NO_CHANGES:
        say("The classes are like that already.")
        return
    parts = [f"merge {old}={new}" for old, new in changes.merged.items()]
    parts += [f"junk {name}" for name in changes.junked] + [f"add {name}" for name in changes.added]
    notes = {"source": "; ".join(parts), "accepted": 0, "relabelled": 0, "dropped": 0}
    versions.add_version(dataset, np.empty(0, np.int64), np.empty(0, np.int32), notes, changes=changes)
