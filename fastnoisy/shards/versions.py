"""Label versions. Each is a list of decisions on top of its parent; version 0 is the index. None is ever deleted."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT
from fastnoisy.storage.files import atomic, file_entry, local_copy, read_json, write_json
from fastnoisy.storage.ownership import free_name
from fastnoisy.storage.urls import Place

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


def _lineage(folder: Place, history: dict[str, Any], number: int) -> Iterator[tuple[dict[str, Any], pa.Table]]:
    """Yield a version and its ancestors with their tables, the newest first."""
    _check_number(folder, history, number)
    while number:
        version = history["versions"][number - 1]
        entry = version["file"]
        with local_copy(folder / entry["name"]) as local:
            if file_entry(entry["name"], local) != entry:
                raise FastnoisyError(f"{folder / entry['name']} does not match its checksum. Restore it from a copy.")
            yield version, pq.ParquetFile(local).read()
        number = version["parent"]


def decisions(folder: Place, number: int | None) -> tuple[int, np.ndarray, np.ndarray]:
    """Return a version's number (None is the current one), its reviewed ids, and their labels or ABSENT if dropped."""
    history = read_history(folder)
    number = history["current"] if number is None else number
    ids, labels = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    for _, table in _lineage(folder, history, number):
        ids.append(table["id"].to_numpy())
        labels.append(table["label"].fill_null(ABSENT).to_numpy())
    unique, newest = np.unique(np.concatenate(ids), return_index=True)
    return number, unique, np.concatenate(labels)[newest]


def past_decisions(folder: Place, ids: np.ndarray) -> dict[int, list[tuple[int, int]]]:
    """Return the (label, time) of each decision on `ids` that led to the current version, the newest first."""
    history = read_history(folder)
    past: dict[int, list[tuple[int, int]]] = {}
    for version, table in _lineage(folder, history, history["current"]):
        rows = table.filter(np.isin(table["id"].to_numpy(), ids))
        applied = int(datetime.fromisoformat(version["time"]).timestamp() * 1000)
        for row in rows.to_pylist():
            label = ABSENT if row["label"] is None else row["label"]
            past.setdefault(row["id"], []).append((label, row.get("decided", applied)))
    return past


def add_version(
    folder: Place, ids: np.ndarray, labels: np.ndarray, notes: dict[str, Any], times: np.ndarray | int = 0
) -> None:
    """Write decisions on top of the current version, and make the result current. The caller holds the folder.

    `times` says when each was made, in milliseconds since 1970, with 0 for now.
    """
    history = read_history(folder)
    now = datetime.now(UTC)
    number = len(history["versions"]) + 1
    columns = {
        "id": ids,
        "label": pa.array(labels, pa.int32(), mask=labels == ABSENT),
        "decided": np.where(times, times, np.full(len(ids), int(now.timestamp() * 1000))),
    }
    name = free_name(folder, f"labels-{number:06d}", ".parquet")  # a file that the history lacks is not ours
    with atomic(folder / name) as temporary:
        pq.write_table(pa.table(columns), temporary)
        entry = file_entry(name, temporary)
    time = now.isoformat(timespec="seconds")
    version = {"version": number, "parent": history["current"], "time": time, **notes, "file": entry}
    write_json(folder / HISTORY, {"current": number, "versions": [*history["versions"], version]})


def make_current(folder: Place, number: int) -> None:
    history = read_history(folder)
    _check_number(folder, history, number)
    write_json(folder / HISTORY, history | {"current": number})
