"""`fastnoisy relabel`: taking a reviewer's decisions in, as a new label version."""

from typing import Any, NamedTuple

import numpy as np

from fastnoisy.auditing.decisions import NOTHING_APPLIED, Decision, read_decisions
from fastnoisy.auditing.meanings import resolve
from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards import versions
from fastnoisy.shards.class_names import ClassChanges
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, JUNK, read_manifest
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.urls import PathLike, Place, locate


class Outcome(NamedTuple):
    applied: int
    outdated: np.ndarray
    """The ids whose decisions were left out, since they would undo later ones."""


def relabel(
    data: PathLike, file: PathLike | None = None, *, undo: bool = False, use: int | None = None, overrule: bool = False
) -> dict[str, Any]:
    """Apply the decisions in `file`, go back one version, or make the version `use` current. Return the versions.

    With `overrule`, decisions that later ones have replaced are applied too.
    """
    folder = locate(data)
    read_manifest(folder)
    if (changes := (file is not None) + undo + (use is not None)) > 1:
        raise FastnoisyError("Give one of FILE, --undo and --use.")
    if overrule and file is None:
        raise FastnoisyError("--overrule needs a FILE of decisions.")
    if changes:
        with exclusive(folder):
            if file is not None:
                _apply_file(Dataset(folder), locate(file), overrule)
            elif use is not None:
                versions.make_current(folder, use)
            else:
                versions.undo(folder)
    return versions.read_history(folder)


def _apply_file(dataset: Dataset, file: Place, overrule: bool) -> None:
    applied, outdated = apply_decisions(dataset, read_decisions(file), file, overrule)
    if len(outdated):
        message = (
            f"{len(outdated):,} of the decisions in {file} would undo later corrections, such as that of "
            f"{dataset.keys(outdated[:1])[0]!r}, and are left out. To go back to them, add --overrule."
        )
        if not applied:
            raise FastnoisyError(f"{message} {NOTHING_APPLIED}")
        say(message)


def apply_decisions(dataset: Dataset, rows: list[Decision], source: Place, overrule: bool = False) -> Outcome:
    """Write those of the decisions that are new as a label version. The caller holds the data set's folder."""
    ids, labels, times, is_accepted, added = resolve(dataset, rows, source)
    reviewed = dataset.labelling.ids
    is_reviewed = np.isin(ids, reviewed)
    current = dataset.labelling.decisions[np.searchsorted(reviewed, ids[is_reviewed])]
    is_same = is_reviewed.copy()
    is_same[is_reviewed] = current == labels[is_reviewed]
    doubtful = np.flatnonzero(is_reviewed & (~is_same | (times > 0)))
    past = dataset.labelling.past_decisions(ids[doubtful])
    is_old = is_same.copy()
    is_old[doubtful] = [_is_old(labels[row], times[row], past[ids[row]]) for row in doubtful]
    is_same &= is_old  # a decision that is made again is recorded, so that those between the two are outdated
    is_outdated = is_old & ~is_same & (not overrule)
    is_new = ~is_same & ~is_outdated
    if is_same.any():
        say(f"{is_same.sum():,} of the decisions in {source} were applied already.")
    if is_new.any():
        counts = {
            "accepted": is_accepted,
            "relabelled": (labels >= 0) & ~is_accepted,
            "junk": labels == JUNK,
            "dropped": labels == ABSENT,
        }
        notes = {"source": source.name} | {name: int(where[is_new].sum()) for name, where in counts.items()}
        new_times = 0 if overrule else times[is_new]
        versions.add_version(dataset, ids[is_new], labels[is_new], notes, new_times, ClassChanges(added=added))
    verified = dataset.labels.verified[ids]
    if replaced := int((is_new & (is_reviewed | ((verified != ABSENT) & (verified != labels)))).sum()):
        say(f"{replaced:,} of the decisions replace a verified label or an earlier decision.")
    return Outcome(int(is_new.sum()), ids[is_outdated])


def _is_old(label: int, time: int, past: list[tuple[int, int]]) -> bool:
    """Return whether a decision has been applied before, or was made before the one in force."""
    if not time:
        return any(label == earlier for earlier, _ in past)
    return time < past[0][1] or (label, time) in past  # a browser's clock may be ahead
