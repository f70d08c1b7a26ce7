"""Reading a reviewer's decisions from a table or from Label Studio, and telling them from other tables of labels."""

import hashlib
import json
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.auditing import label_studio
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards import versions
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, digest_of
from fastnoisy.shards.sources.listing import key_of
from fastnoisy.storage.csv_writing import from_text
from fastnoisy.storage.table_reading import open_text, read_records
from fastnoisy.storage.urls import Place

NOTHING_APPLIED = "Nothing was applied."
ASK_FOR_ACTIONS = "To apply rows that you have checked, write accept, relabel, junk or drop in an `action` column."
_TELLTALE_COLUMNS = {
    "given_label_used": "predictions",
    "probability": "predictions",
    "other_path": "near-duplicates",
    "true_label": "a source's labels",
    "split": "a source's labels",
}
"""Tables that have a `label` column for another purpose."""


class Decision(NamedTuple):
    place: int | str
    """Its line, or its task."""
    path: str
    action: str
    label: str
    image_id: str = ""
    decided: str = ""
    """From the audit's page: `t` and the milliseconds since 1970. The letter keeps a spreadsheet from rounding it."""

    @property
    def where(self) -> str:
        return f"line {self.place}" if isinstance(self.place, int) else self.place

    @property
    def names_image(self) -> bool:
        """A user's table may have an `image_id` column of its own."""
        return bool(self.image_id and re.fullmatch(r"x[0-9a-f]{16}", self.image_id, re.IGNORECASE))

    @property
    def time(self) -> int:
        """Return 0 where it is unknown."""
        return int(self.decided[1:]) if self.decided and re.fullmatch(r"[tT][0-9]{1,15}", self.decided) else 0


def image_ids(dataset: Dataset, ids: np.ndarray) -> list[str]:
    """Return what ties a decision to the image that the reviewer saw. Paths such as 0001.jpg recur among data sets."""
    if dataset.manifest["format_version"] > 1:
        digests = dataset.digests[ids].tolist()
    else:  # its index has none, and computing them all would read every image
        digests = [digest_of(encoded.data) for encoded in dataset.read_many(ids.tolist())]
    return [f"x{digest:016x}" for digest in digests]


def identity_of(dataset: Dataset, samples: int) -> str:
    """Return a digest of the shards that hold the first `samples` ids. No label version or append changes it."""
    shards = dataset.manifest["shards"][: int(dataset.shard[:samples].max()) + 1]
    return hashlib.sha256(" ".join(shard["sha256"] for shard in shards).encode()).hexdigest()[:16]


def applied_times(dataset: Dataset) -> np.ndarray:
    """Return when the decisions in any label version were made, undone ones too. A page offers those no more."""
    history = versions.read_history(dataset.folder)
    tables = (versions.read_decisions(dataset.folder, version) for version in history["versions"])
    times = [table["decided"].unique().to_numpy() for table in tables if "decided" in table.column_names]
    return np.unique(np.concatenate([np.empty(0, np.int64), *times]))


def find_samples(dataset: Dataset, paths: list[str], *, as_stored: bool = False) -> np.ndarray:
    """Return each path's id, or ABSENT. Unless it is `as_stored`, a path may be escaped, or from Windows."""
    keys = dataset.table("key")["key"][: len(dataset)]
    ids = np.full(len(paths), ABSENT, np.int64)
    for spell in [str] if as_stored else [from_text, str, key_of]:
        if len(missing := np.flatnonzero(ids == ABSENT)):
            wanted = pa.array([spell(paths[row]) for row in missing], pa.large_string())
            ids[missing] = pc.index_in(wanted, keys).fill_null(ABSENT).to_numpy()
    return ids


def read_decisions(file: Place) -> list[Decision]:
    if not file.is_file():
        raise FastnoisyError(f"The file of decisions {file} does not exist.")
    rows = _from_json(file) if file.name.casefold().endswith(".json") else _from_table(file)
    if not rows:
        raise FastnoisyError(f"{file} holds no decision. Fill in its `action` or `label` column.")
    return rows


def _from_table(file: Place) -> list[Decision]:
    telltales: list[str] = []

    def choose(names: list[str]) -> list[str]:
        if not {"action", "label"} & set(names):
            raise FastnoisyError(
                f"{file} has neither an `action` nor a `label` column. An audit's suggestions are no decisions: "
                "review them on its page, or add a `label` column to the rows that you have checked. "
                f"{NOTHING_APPLIED}"
            )
        telltales.extend(name for name in _TELLTALE_COLUMNS if name in names)
        return ["path", "action", "label", "image_id", "decided"]

    rows = [Decision(line, *cells) for line, cells in read_records(file, choose) if cells[1] or cells[2]]
    if telltales and not (rows := [row for row in rows if row.action]):
        raise FastnoisyError(
            f"{file} has a `{telltales[0]}` column, so it holds {_TELLTALE_COLUMNS[telltales[0]]}, which are no "
            f"decisions. {ASK_FOR_ACTIONS} {NOTHING_APPLIED}"
        )
    return rows


def _from_json(file: Place) -> list[Decision]:
    with open_text(file) as text:
        content = text.read()
    try:
        tasks = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FastnoisyError(f"{file} is not valid JSON: {error}. {NOTHING_APPLIED}") from None
    return [Decision(*fields) for fields in label_studio.decisions(tasks, file)]
