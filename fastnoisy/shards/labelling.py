"""What a label version makes of the index's classes, labels and splits."""

from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.shards import versions
from fastnoisy.shards.class_names import ClassNames
from fastnoisy.shards.format import ABSENT, JUNK, LEFT_OUT, renumbering
from fastnoisy.shards.labels import Labels
from fastnoisy.storage.arrays import assign, blocks
from fastnoisy.storage.urls import Place

EMPTIED = -3
"""In a past decision, a class that has since lost all its samples."""


def _look_up_in_place(column: np.ndarray, table: np.ndarray) -> None:
    """A large column is mapped, and each page that is written to becomes this process's own."""
    assign(column, lambda rows: table[column[rows]])


class Labelling:
    """A label version, applied. All its class numbers are places in `classes`."""

    def __init__(
        self, folder: Place, manifest: dict[str, Any], number: int | None, split: np.ndarray, stored: Labels
    ) -> None:
        """Take the index's splits and labels, whose arrays are changed in place."""
        self._folder = folder
        self._stored_classes: list[str] = manifest["classes"]
        self._merged_by_shard: dict[str, str] = manifest["settings"].get("merge", {})
        self._lineage = versions.lineage(folder, number)
        self.number: int = self._lineage[-1]["version"] if self._lineage else 0
        self.names = ClassNames(self._stored_classes, self._lineage)
        self._set_classes(self.names.in_use)
        self.ids = np.empty(0, np.int64)
        """The sorted ids on which a decision is in force."""
        self.decisions = np.empty(0, np.int32)
        """For each of `ids`, a class, JUNK, or ABSENT if the sample is dropped."""
        self.labels = stored
        if self._lineage:
            self._apply(split)
        labels = self.labels
        assign(labels.unlabelled, lambda rows: (labels.best(rows) == ABSENT) & ~labels.junk[rows])
        labels.unlabelled[self.dropped] = False

    @property
    def dropped(self) -> np.ndarray:
        return self.ids[self.decisions == ABSENT]

    def current_class(self, name: str) -> str | None:
        """Return the class that an earlier one has become, or None if it is unknown, junk or emptied."""
        for earlier in (name, self._merged_by_shard.get(name, name)):
            if (current := self.names.follow(earlier)) in self._numbers:
                return current
        return None

    def renumber(self, stored: np.ndarray) -> np.ndarray:
        """Return labels of the index as current classes. Where there is none, they are ABSENT."""
        return np.maximum(self._table(self._stored_classes)[stored], ABSENT)

    def past_decisions(self, ids: np.ndarray) -> dict[int, list[tuple[int, int]]]:
        """Return the (label, time) of each decision on `ids` that led to this version, the newest first."""
        past: dict[int, list[tuple[int, int]]] = {}
        for version in reversed(self._lineage):
            rows = versions.read_decisions(self._folder, version)
            rows = rows.filter(np.isin(rows["id"].to_numpy(), ids))
            applied = int(datetime.fromisoformat(version["time"]).timestamp() * 1000)
            times = rows["decided"].to_pylist() if "decided" in rows.column_names else [applied] * len(rows)
            for sample, label, time in zip(rows["id"].to_pylist(), self._labels_in(rows).tolist(), times, strict=True):
                past.setdefault(sample, []).append((label, time))
        return past

    def _set_classes(self, classes: list[str]) -> None:
        self.classes = classes
        self._numbers = {name: number for number, name in enumerate(classes)}

    def _table(self, names: list[str]) -> np.ndarray:
        """Return the table that turns places in `names` into current labels."""
        followed = map(self.names.follow, names)
        return renumbering([JUNK if name is None else self._numbers.get(name, EMPTIED) for name in followed])

    def _labels_in(self, decisions: pa.Table) -> np.ndarray:
        if "label" in decisions.column_names:  # format version 2 has the index's numbers, and no junk
            return self._table(self._stored_classes)[decisions["label"].fill_null(ABSENT).to_numpy()]
        names = pc.unique(decisions["class"].drop_null())
        places = pc.index_in(decisions["class"], names).fill_null(ABSENT).to_numpy()
        return self._table(names.to_pylist())[np.where(decisions["junk"].to_numpy(), JUNK, places)]

    def _apply(self, split: np.ndarray) -> None:
        labels = self.labels
        table = self._table(self._stored_classes)
        for column in (labels.given, labels.verified):
            _look_up_in_place(column, table)
        was_used = self._is_used_by_samples()
        self._read_decisions(was_used)

        is_kept = self.decisions != ABSENT
        split[self.dropped] = LEFT_OUT
        labels.verified[self.ids[is_kept]] = self.decisions[is_kept]
        labels.junk[self.ids] = False
        for rows in blocks(len(split)):
            is_junk = labels.best(rows) == JUNK
            labels.junk[rows][is_junk] = True
            labels.given[rows][is_junk | (labels.given[rows] == JUNK)] = ABSENT
            labels.verified[rows][is_junk] = ABSENT
        labels.junk[self.dropped] = False
        if "classes" in self._lineage[-1]:  # a version of format 2 keeps the classes that it emptied
            self._remove_classes(was_used & ~self._is_used_by_samples(split))
        labels.reviewed[self.ids[self.decisions >= 0]] = True

    def _is_used(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels[labels >= 0], minlength=len(self.classes)) > 0

    def _is_used_by_samples(self, split: np.ndarray | None = None) -> np.ndarray:
        """Return which classes are some sample's best label. With `split`, a sample that is in none does not count."""
        is_used = np.zeros(len(self.classes), bool)
        for rows in blocks(len(self.labels.given)):
            best = self.labels.best(rows)
            is_used |= self._is_used(best if split is None else best[split[rows] != LEFT_OUT])
        return is_used

    def _read_decisions(self, was_used: np.ndarray) -> None:
        """Find the newest decision on each id. Note in `was_used` the classes that any decision has named."""
        ids = []
        labels = []
        for version in self._lineage:
            # An added class waits for its samples, even if it had some once.
            added = self._table(version.get("classes", {}).get("added", []))
            was_used[added[added >= 0]] = False
            decisions = versions.read_decisions(self._folder, version)
            ids.append(decisions["id"].to_numpy())
            labels.append(self._labels_in(decisions))
            was_used |= self._is_used(labels[-1])
        self.ids, newest = np.unique(np.concatenate(ids[::-1]), return_index=True)
        self.decisions = np.concatenate(labels[::-1])[newest]

    def _remove_classes(self, is_emptied: np.ndarray) -> None:
        if not is_emptied.any() or (~is_emptied).sum() < 2:  # no model has fewer than two classes
            return
        table = renumbering(np.where(is_emptied, ABSENT, np.cumsum(~is_emptied) - 1))
        for column in (self.labels.given, self.labels.verified, self.decisions):
            _look_up_in_place(column, table)
        self._set_classes([name for name, is_gone in zip(self.classes, is_emptied, strict=True) if not is_gone])
