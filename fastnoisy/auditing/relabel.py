"""`fastnoisy relabel`: taking a reviewer's decisions in, as a new label version."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.auditing.decisions import ASK_FOR_ACTIONS, NOTHING_APPLIED, Decision, image_ids, read_decisions
from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards import versions
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, read_manifest
from fastnoisy.shards.sources.listing import class_name, key_of
from fastnoisy.storage.csv_writing import from_text
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.urls import PathLike, Place, locate

ACTIONS = ("accept", "relabel", "drop")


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
            history = versions.read_history(folder)
            if file is not None:
                _apply(Dataset(folder), locate(file), overrule)
            elif use is not None:
                versions.make_current(folder, use)
            elif history["current"]:
                versions.make_current(folder, history["versions"][history["current"] - 1]["parent"])
            else:
                raise FastnoisyError(f"{folder} has its original labels, so there is nothing to undo.")
    return versions.read_history(folder)


def _apply(dataset: Dataset, file: Place, overrule: bool) -> None:
    ids, labels, times = _resolve(dataset, file)
    reviewed = dataset.labelling.ids
    current = dataset.labelling.decisions
    is_reviewed = np.isin(ids, reviewed)
    is_same = is_reviewed.copy()
    is_same[is_reviewed] = current[np.searchsorted(reviewed, ids[is_reviewed])] == labels[is_reviewed]
    doubtful = np.flatnonzero(is_reviewed & (~is_same | (times > 0)))
    past = dataset.labelling.past_decisions(ids[doubtful])
    is_old = is_same.copy()
    is_old[doubtful] = [_is_old(labels[row], times[row], past[ids[row]]) for row in doubtful]
    is_same &= is_old  # a decision that is made again is recorded, so that those between the two are outdated
    is_outdated = is_old & ~is_same & (not overrule)
    is_new = ~is_same & ~is_outdated
    if is_same.any():
        say(f"{is_same.sum():,} of the decisions in {file} were applied already.")
    if is_outdated.any():
        message = (
            f"{is_outdated.sum():,} of the decisions in {file} would undo later corrections, such as that of "
            f"{dataset.keys(ids[is_outdated][:1])[0]!r}, and are left out. To go back to them, add --overrule."
        )
        if not is_new.any():
            raise FastnoisyError(f"{message} {NOTHING_APPLIED}")
        say(message)
    if not is_new.any():
        return
    ids, labels, verified = ids[is_new], labels[is_new], dataset.labels.verified[ids[is_new]]
    dropped = int((labels == ABSENT).sum())
    accepted = int(((labels == _own(dataset, ids)) & (labels != ABSENT)).sum())
    counts = {"accepted": accepted, "relabelled": len(ids) - accepted - dropped, "dropped": dropped}
    versions.add_version(dataset, ids, labels, {"source": file.name, **counts}, 0 if overrule else times[is_new])
    if replaced := int((is_reviewed[is_new] | ((verified != ABSENT) & (verified != labels))).sum()):
        say(f"{replaced:,} of the decisions replace a verified label or an earlier decision.")


def _is_old(label: int, time: int, past: list[tuple[int, int]]) -> bool:
    """Return whether a decision has been applied before, or was made before the one in force."""
    if not time:
        return any(label == earlier for earlier, _ in past)
    return time < past[0][1] or (label, time) in past  # a browser's clock may be ahead


def _own(dataset: Dataset, ids: np.ndarray) -> np.ndarray:
    """Return the labels that `accept` keeps."""
    given = dataset.labels.given[ids]
    return np.where(given != ABSENT, given, dataset.labels.verified[ids])


def _resolve(dataset: Dataset, file: Place) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ids that the file decides on, each once, with their labels (ABSENT to drop) and times."""
    rows = read_decisions(file)

    def refuse(row: Any, fault: object) -> FastnoisyError:
        return FastnoisyError(f"{file}, {rows[row].where}: {fault} {NOTHING_APPLIED}")

    ids = _find(dataset, [row.path for row in rows])
    if len(missing := np.flatnonzero(ids == ABSENT)):
        more = f" {len(missing) - 1} more paths are unknown too." if len(missing) > 1 else ""
        raise refuse(missing[0], f"{dataset.folder} has no sample {rows[missing[0]].path!r}.{more}")
    tied = [number for number, row in enumerate(rows) if row.names_image]
    for number, image_id in zip(tied, image_ids(dataset, ids[tied]), strict=True):
        if rows[number].image_id.casefold() != image_id:
            raise refuse(
                number,
                f"{rows[number].path!r} is another image in {dataset.folder}, so these are another data set's "
                "decisions. If it is the same picture at another size, delete the `image_id` column.",
            )
    own = _own(dataset, ids)
    resolve = partial(_meaning, {name: n for n, name in enumerate(dataset.classes)})
    meanings = {}
    labels = np.empty(len(ids), np.int32)
    for number, row in enumerate(rows):
        if (pair := (row.action, row.label)) not in meanings:
            try:
                meanings[pair] = resolve(*pair)
            except FastnoisyError as error:
                raise refuse(number, error) from None
        accepts, label = meanings[pair]
        if accepts and label not in (ABSENT, own[number]):
            raise refuse(number, f"`accept` keeps the given label, which is not {row.label!r}. Write `relabel`.")
        labels[number] = own[number] if accepts else label
    deciding = _deciding_rows(dataset, file, rows, labels == own)
    _, firsts, inverse = np.unique(ids[deciding], return_index=True, return_inverse=True)
    firsts = deciding[firsts]
    if len(clashes := np.flatnonzero(labels[deciding] != labels[firsts][inverse])):
        later = deciding[clashes[0]]
        first = firsts[inverse[clashes[0]]]
        raise refuse(later, f"{rows[later].path!r} has another decision on {rows[first].where}. Keep one.")
    return ids[firsts], labels[firsts], np.array([rows[number].time for number in firsts], np.int64)


def _deciding_rows(dataset: Dataset, file: Place, rows: list[Decision], repeats: np.ndarray) -> np.ndarray:
    """Return the rows with an action, and those whose label differs from the given one."""
    has_action = np.array([bool(row.action) for row in rows])
    deciding = np.flatnonzero(has_action | ~repeats)
    # Noise that `shard` has added makes the source's labels differ from the given ones, with no edit.
    has_added_noise = dataset.manifest["settings"].get("noise") is not None
    is_source = has_added_noise and not has_action.any() and len(rows) >= len(dataset)
    if is_source or not len(deciding):
        raise FastnoisyError(
            f"{file} repeats the labels that {dataset.folder} was made from, which are no decisions. "
            f"{ASK_FOR_ACTIONS} {NOTHING_APPLIED}"
        )
    if passed_over := len(rows) - len(deciding):
        say(f"{passed_over:,} rows repeat the given label and have no action, so they verify nothing.")
    return deciding


def _meaning(numbers: dict[str, int], action: str, name: str) -> tuple[bool, int]:
    """Return whether the given label is accepted, and the class that is named."""
    if (action := action.casefold() or "relabel") not in ACTIONS:
        raise unknown("action", action, ACTIONS)
    if action == "drop" or (action == "accept" and not name):
        return action == "accept", ABSENT
    if not name:
        raise FastnoisyError("`relabel` needs a class in the `label` column.")
    for spelling in (name, from_text(name), class_name(from_text(name))):
        if spelling in numbers:
            return action == "accept", numbers[spelling]
    if len(alike := [n for other, n in numbers.items() if other.casefold() == name.casefold()]) == 1:
        return action == "accept", alike[0]
    raise unknown("class", name, numbers)


def _find(dataset: Dataset, paths: list[str]) -> np.ndarray:
    """Return each path's id, or ABSENT. A path that is not there as it stands may be escaped, or from Windows."""
    keys = dataset.table("key")["key"]

    def look_up(wanted: Any) -> np.ndarray:
        return pc.index_in(pa.array(wanted, pa.large_string()), keys).fill_null(ABSENT).to_numpy().astype(np.int64)

    ids = look_up([from_text(path) for path in paths])
    for spell in (str, key_of):
        if len(missing := np.flatnonzero(ids == ABSENT)):
            ids[missing] = look_up([spell(paths[row]) for row in missing])
    return ids
