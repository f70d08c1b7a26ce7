"""Label versions on disk. Each has decisions on samples, and changes to the classes, on top of its parent.

Version 0 is the index. None is ever deleted. `labelling.py` works out what a version means.
"""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.class_names import NO_CHANGES, ClassChanges
from fastnoisy.shards.format import JUNK
from fastnoisy.storage.files import atomic, file_entry, local_copy, read_json, write_json
from fastnoisy.storage.ownership import free_name
from fastnoisy.storage.urls import Place

if TYPE_CHECKING:
    from fastnoisy.shards.dataset import Dataset

HISTORY = "labels.json"


def read_history(folder: Place) -> dict[str, Any]:
    """Return {"current": number, "versions": [...]}. Version n is at place n - 1."""
    if not (folder / HISTORY).is_file():
        return {"current": 0, "versions": []}
    history = read_json(folder / HISTORY)
    if not (isinstance(history, dict) and history.keys() >= {"current", "versions"}):
        raise FastnoisyError(f"{folder / HISTORY} was not written by fastnoisy, which needs that name. Move it away.")
    return history


def _check_number(folder: Place, history: dict[str, Any], number: int) -> None:
    if not 0 <= number <= len(history["versions"]):
        raise FastnoisyError(f"{folder} has the label versions 0 to {len(history['versions'])}, and not {number}.")


def lineage(folder: Place, number: int | None) -> list[dict[str, Any]]:
    """Return the history's entries for a version (None is the current one) and its ancestors, the oldest first."""
    history = read_history(folder)
    number = history["current"] if number is None else number
    _check_number(folder, history, number)
    found = []
    while number:
        found.append(history["versions"][number - 1])
        number = found[-1]["parent"]
    return found[::-1]


def read_decisions(folder: Place, version: dict[str, Any]) -> pa.Table:
    entry = version["file"]
    with local_copy(folder / entry["name"]) as local:
        if file_entry(entry["name"], local) != entry:
            raise FastnoisyError(f"{folder / entry['name']} does not match its checksum. Restore it from a copy.")
        return pq.ParquetFile(local).read()


def add_version(
    dataset: "Dataset",
    ids: np.ndarray,
    labels: np.ndarray,
    notes: dict[str, Any],
    times: np.ndarray | int = 0,
    changes: ClassChanges = NO_CHANGES,
) -> None:
    """Write a version on top of the data set's, and make it current. The caller holds the folder.

    A label is ABSENT to drop the sample, JUNK, or a place in `[*dataset.classes, *changes.added]`.
    `times` says when each decision was made, in milliseconds since 1970, with 0 for now.
    """
    folder = dataset.folder
    dataset.labelling.names.check(changes, dataset.classes)
    history = read_history(folder)
    now = datetime.now(UTC)
    number = len(history["versions"]) + 1
    # Classes go by name, since their numbers differ from version to version.
    names = pa.array([*dataset.classes, *changes.added], pa.string())
    columns = {
        "id": pa.array(ids, pa.int64()),
        "class": names.take(pa.array(labels, pa.int32(), mask=labels < 0)),
        "junk": labels == JUNK,
        "decided": np.where(times, times, np.full(len(ids), int(now.timestamp() * 1000))),
    }
    name = free_name(folder, f"labels-{number:06d}", ".parquet")  # a file that the history lacks is not ours
    with atomic(folder / name) as temporary:
        pq.write_table(pa.table(columns), temporary)
        entry = file_entry(name, temporary)
    version = {
        "version": number,
        "parent": dataset.label_version,
        "time": now.isoformat(timespec="seconds"),
        **notes,
        "classes": {"stored": len(dataset.manifest["classes"]), **asdict(changes)},
        "file": entry,
    }
    write_json(folder / HISTORY, {"current": number, "versions": [*history["versions"], version]})


def make_current(folder: Place, number: int) -> None:
    history = read_history(folder)
    _check_number(folder, history, number)
    write_json(folder / HISTORY, history | {"current": number})


def undo(folder: Place) -> None:
    """Make the current version's parent current. The caller holds the folder."""
    if not (versions := lineage(folder, None)):
        raise FastnoisyError(f"{folder} has its original labels, so there is nothing to undo.")
    make_current(folder, versions[-1]["parent"])
