"""A source's samples as columns, while they are being read. No reader keeps a Python object for each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, SPLITS, TRAIN
from fastnoisy.shards.sources.origins import NOWHERE
from fastnoisy.storage.spilling import in_blocks
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

LABELS = ("given", "verified", "oracle")
_TYPES = {"split": np.int8, **dict.fromkeys(LABELS, np.int32), "place": np.int64}


class Row(NamedTuple):
    """One sample, for a reader that finds them one by one. The labels are class names."""

    key: str
    split: str
    given: str | None
    verified: str | None = None
    oracle: str | None = None
    place: int = NOWHERE


@dataclass(frozen=True)
class Rows:
    keys: Texts
    names: list[str]
    """The labels are places among these, or ABSENT. The names differ, and some may label no row."""
    split: np.ndarray
    given: np.ndarray
    verified: np.ndarray
    oracle: np.ndarray
    place: np.ndarray

    @classmethod
    def from_columns(cls, keys: Texts, names: list[str], **columns: np.ndarray | int) -> "Rows":
        """Take an array or one number for each column. By default a row is an unlabelled file in train."""
        columns = {"split": TRAIN, **dict.fromkeys(LABELS, ABSENT), "place": NOWHERE, **columns}
        return cls(keys, names, **{name: _compact(columns[name], len(keys), kind) for name, kind in _TYPES.items()})

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        """The names are in the order in which they appear."""
        return cls.joined(map(cls._of_block, in_blocks(rows)))

    @classmethod
    def _of_block(cls, rows: list[Row]) -> "Rows":
        names = [name for name in dict.fromkeys(label for row in rows for label in row[2:5]) if name is not None]
        numbers: dict[str | None, int] = {None: ABSENT} | {name: number for number, name in enumerate(names)}
        return cls.from_columns(
            Texts.of(row.key for row in rows),
            names,
            split=np.array([SPLITS.index(row.split) for row in rows]),
            given=np.array([numbers[row.given] for row in rows]),
            verified=np.array([numbers[row.verified] for row in rows]),
            oracle=np.array([numbers[row.oracle] for row in rows]),
            place=np.array([row.place for row in rows]),
        )

    @classmethod
    def joined(cls, parts: Iterable["Rows"]) -> "Rows":
        numbers: dict[str, int] = {}
        columns = {name: [np.empty(0, kind)] for name, kind in _TYPES.items()}

        def keys_of(part: Rows) -> Texts:
            part = part.relabelled([numbers.setdefault(name, len(numbers)) for name in part.names], [])
            for name, pieces in columns.items():
                pieces.append(getattr(part, name))
            return part.keys

        keys = Texts.joined(map(keys_of, parts))
        whole = {name: _compact(np.concatenate(columns.pop(name)), len(keys), kind) for name, kind in _TYPES.items()}
        return cls(keys, list(numbers), **whole)

    def __len__(self) -> int:
        return len(self.keys)

    def with_columns(self, **columns: np.ndarray | int) -> "Rows":
        return Rows.from_columns(self.keys, self.names, **{name: getattr(self, name) for name in _TYPES} | columns)

    def take(self, rows: np.ndarray) -> "Rows":
        columns = {name: _compact(getattr(self, name)[rows], len(rows), kind) for name, kind in _TYPES.items()}
        return Rows(self.keys.take(rows), self.names, **columns)

    def relabelled(self, numbers: Sequence[int], names: list[str]) -> "Rows":
        """Turn each of the names into the one at that place of `numbers`, among the new `names`."""
        table = np.array([*numbers, ABSENT], np.int32)
        return replace(self.with_columns(**{name: table[getattr(self, name)] for name in LABELS}), names=names)

    def names_in(self, *columns: str) -> set[str]:
        """Return the names that these label columns have."""
        is_used = np.zeros(len(self.names) + 1, bool)  # ABSENT marks the last
        for column in columns:
            is_used[getattr(self, column)] = True
        return {self.names[number] for number in np.flatnonzero(is_used[:-1])}

    def splits(self, is_chosen: np.ndarray | bool = True) -> set[str]:
        return {name for number, name in enumerate(SPLITS) if ((self.split == number) & is_chosen).any()}

    def without_repeats(self) -> "Rows":
        """Return each key's first row, sorted by key."""
        rows = self.take(self.keys.order())
        return rows.take(np.flatnonzero(~rows.keys.repeats()))


def _compact(values: np.ndarray | int, count: int, kind: type) -> np.ndarray:
    """Most sources have several columns with one value throughout. Such a column takes no memory."""
    array: np.ndarray = np.asarray(values, kind)
    if array.ndim and not (count and array.min() == array.max()):
        return array
    return np.broadcast_to(array.flat[0], count)


def first_rows(numbers: np.ndarray, count: int) -> np.ndarray:
    """Return the first row that has each number below `count`, or the count of rows if none has. ABSENT is none."""
    firsts = np.full(count + 1, len(numbers))
    np.minimum.at(firsts, numbers, np.arange(len(numbers)))
    return firsts[:-1]


def first_mentions(
    rows: Rows, position: Callable[[int], tuple[Place, int]], ignored: Sequence[int] = ()
) -> tuple[Rows, np.ndarray]:
    """Return each path's first row, sorted by path, and their numbers. Refuse a path whose rows disagree.

    `position` gives a number's file and line.
    """
    numbers = rows.keys.order()
    if ignored:
        numbers = numbers[np.isin(numbers, ignored, invert=True)]
    rows = rows.take(numbers)
    is_repeat = rows.keys.repeats()
    if not is_repeat.any():
        return rows, numbers
    repeats = np.flatnonzero(is_repeat)
    differs = np.any([getattr(rows, name)[repeats] != getattr(rows, name)[repeats - 1] for name in _TYPES], axis=0)
    firsts = np.flatnonzero(~is_repeat)
    if differs.any():
        later = repeats[differs][numbers[repeats[differs]].argmin()]
        first = firsts[firsts.searchsorted(later) - 1]
        (file, line), (other_file, other_line) = position(numbers[first]), position(numbers[later])
        where = f"lines {line} and {other_line}"
        if other_file != file:
            where = f"line {line}, and {other_file} on line {other_line},"
        raise FastnoisyError(
            f"{file} lists {rows.keys[later]} on {where} with different labels or splits. Keep one of them."
        )
    return rows.take(firsts), numbers[firsts]
