"""What rows of decisions mean for a data set: which sample gets which label. One bad row refuses them all."""

from typing import NamedTuple

import numpy as np

from fastnoisy.auditing.decisions import ASK_FOR_ACTIONS, NOTHING_APPLIED, Decision, find_samples, image_ids
from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import ABSENT, JUNK
from fastnoisy.shards.sources.listing import class_name
from fastnoisy.storage.csv_writing import from_text
from fastnoisy.storage.urls import Place

ACTIONS = ("accept", "relabel", "new_class", "junk", "drop")


class Resolved(NamedTuple):
    ids: np.ndarray
    """Each is there once."""
    labels: np.ndarray
    """ABSENT to drop, JUNK, or a place in the data set's classes followed by `added`."""
    times: np.ndarray
    is_accepted: np.ndarray
    """Whether the label is the one that the sample came with."""
    added: list[str]


class _Classes:
    """The classes that rows may name: the data set's, under their earlier names too, and those that rows add."""

    def __init__(self, dataset: Dataset, rows: list[Decision]) -> None:
        self._dataset = dataset
        self._numbers = {name: number for number, name in enumerate(dataset.classes)}
        self.added: list[str] = []
        for cell in dict.fromkeys(row.label for row in rows if _action_of(row.action) == "new_class"):
            if self._find(cell) is None and (name := class_name(from_text(cell))):
                self._numbers[name] = len(self._numbers)
                self.added.append(name)

    def _find(self, cell: str) -> int | None:
        for spelling in (cell, from_text(cell), class_name(from_text(cell)) or ""):
            if (name := self._dataset.current_class(spelling) or spelling) in self._numbers:
                return self._numbers[name]
        alike = [number for name, number in self._numbers.items() if name.casefold() == cell.casefold()]
        return alike[0] if len(alike) == 1 else None

    def meaning(self, action: str, cell: str) -> tuple[bool, int]:
        """Return whether the given label is accepted, and the label that is named."""
        if (action := _action_of(action)) not in ACTIONS:
            raise unknown("action", action, ACTIONS)
        if action == "junk":
            return False, JUNK
        if action == "drop" or (action == "accept" and not cell):
            return action == "accept", ABSENT
        if not cell:
            raise FastnoisyError(f"`{action}` needs a class in the `label` column.")
        if (number := self._find(cell)) is None:
            raise FastnoisyError(f"{unknown('class', cell, self._numbers)} To add it, write the action `new_class`.")
        return action == "accept", number


def _action_of(cell: str) -> str:
    return cell.casefold().replace(" ", "_") or "relabel"


def resolve(dataset: Dataset, rows: list[Decision], source: Place) -> Resolved:
    def refuse(row: int | np.integer, fault: object) -> FastnoisyError:
        return FastnoisyError(f"{source}, {rows[row].where}: {fault} {NOTHING_APPLIED}")

    ids = find_samples(dataset, [row.path for row in rows])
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
    own = _own_labels(dataset, ids)
    classes = _Classes(dataset, rows)
    meanings = {}
    labels = np.empty(len(ids), np.int32)
    for number, row in enumerate(rows):
        if (pair := (row.action, row.label)) not in meanings:
            try:
                meanings[pair] = classes.meaning(*pair)
            except FastnoisyError as error:
                raise refuse(number, error) from None
        accepts, label = meanings[pair]
        if accepts and own[number] == ABSENT:
            raise refuse(number, f"{row.path!r} has no label to accept. Write `relabel` and its class.")
        if accepts and label not in (ABSENT, own[number]):
            raise refuse(number, f"`accept` keeps the given label, which is not {row.label!r}. Write `relabel`.")
        labels[number] = own[number] if accepts else label
    is_accepted = (labels == own) & (own != ABSENT)
    deciding = _deciding_rows(dataset, source, rows, is_accepted)
    _, firsts, inverse = np.unique(ids[deciding], return_index=True, return_inverse=True)
    firsts = deciding[firsts]
    if len(clashes := np.flatnonzero(labels[deciding] != labels[firsts][inverse])):
        later = deciding[clashes[0]]
        first = firsts[inverse[clashes[0]]]
        raise refuse(later, f"{rows[later].path!r} has another decision on {rows[first].where}. Keep one.")
    times = np.array([rows[number].time for number in firsts], np.int64)
    return Resolved(ids[firsts], labels[firsts], times, is_accepted[firsts], classes.added)


def _own_labels(dataset: Dataset, ids: np.ndarray) -> np.ndarray:
    """Return the labels that `accept` keeps. For a sample that was made junk, that is the one it came with."""
    source = dataset.source_labels()
    own = source.given[ids]
    for fallback in (dataset.labels.verified, source.verified):
        own = np.where(own != ABSENT, own, fallback[ids])
    return own


def _deciding_rows(dataset: Dataset, source: Place, rows: list[Decision], repeats: np.ndarray) -> np.ndarray:
    """Return the rows with an action, and those whose label differs from the given one."""
    has_action = np.array([bool(row.action) for row in rows])
    deciding = np.flatnonzero(has_action | ~repeats)
    # Noise that `shard` has added makes the source's labels differ from the given ones, with no edit.
    has_added_noise = dataset.manifest["settings"].get("noise") is not None
    is_source = has_added_noise and not has_action.any() and len(rows) >= len(dataset)
    if is_source or not len(deciding):
        raise FastnoisyError(
            f"{source} repeats the labels that {dataset.folder} was made from, which are no decisions. "
            f"{ASK_FOR_ACTIONS} {NOTHING_APPLIED}"
        )
    if passed_over := len(rows) - len(deciding):
        say(f"{passed_over:,} rows repeat the given label and have no action, so they verify nothing.")
    return deciding
