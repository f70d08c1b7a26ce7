"""What every source is read into: keys with their labels and splits, and the origin of their bytes."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import ABSENT, MAX_CLASSES, SPLITS
from fastnoisy.shards.sources.names import SPLIT_NAMES
from fastnoisy.shards.sources.origins import NOWHERE, Origin
from fastnoisy.storage.urls import Place

_EXAMPLES = 3


class Columns(NamedTuple):
    """What the user said of a source: the columns, or fields, of its labels and paths, and its images' folder."""

    given: str | None = None
    verified: str | None = None
    oracle: str | None = None
    path: str | None = None
    image_root: str | None = None
    earlier_classes: tuple[str, ...] = ()
    """Those of the data set that the source is appended to. They settle what a source alone leaves open."""

    @property
    def are_named(self) -> bool:
        return any((*self.labels, self.path, self.image_root))

    @property
    def labels(self) -> tuple[str | None, str | None, str | None]:
        return self.given, self.verified, self.oracle


class Row(NamedTuple):
    """One sample. The labels are class names."""

    key: str
    split: str
    given: str | None
    verified: str | None = None
    oracle: str | None = None
    place: int = NOWHERE


@dataclass(frozen=True)
class Listing:
    """A source's samples. A row whose given and verified labels are both ABSENT is unlabelled."""

    origin: Origin
    classes: list[str]
    keys: pa.Array
    place: np.ndarray
    split: np.ndarray
    given: np.ndarray
    verified: np.ndarray
    oracle: np.ndarray
    rejected: list[tuple[str, str]]
    """Keys that are quarantined unread, with the reasons."""
    extras: pa.Table | None = None
    """The source's other columns, as strings, with a row for each key. An empty cell is null.

    The names are spelt as in the source. Compare them through `text_table.column_name`.
    """
    layout: str = ""
    """What was read, as a phrase such as "class folders in train/ and val/"."""
    unlisted: int = 0
    """How many of the source's images no row names."""
    unlisted_examples: list[str] = field(default_factory=list)
    has_class_list: bool = False
    """Whether the classes come from a list or from a public layout, so that they cannot have been misread."""

    def take(self, rows: np.ndarray) -> "Listing":
        """Return the listing of the numbered rows, in the order given. The classes stay as they are."""
        numbers = {name: getattr(self, name)[rows] for name in ("place", "split", "given", "verified", "oracle")}
        extras = None if self.extras is None else self.extras.take(rows)
        return replace(self, keys=self.keys.take(rows), extras=extras, **numbers)


@dataclass
class Draft:
    """What a reader has found, before it is numbered and sorted."""

    rows: list[Row]
    layout: str
    classes: list[str] | None = None
    """In the source's own order, if it has one."""
    rejected: list[tuple[str, str]] = field(default_factory=list)
    extras: pa.Table | None = None
    """For the first rows. Those that were added later have no cells."""

    @property
    def has_labels(self) -> bool:
        return any(row.given or row.verified for row in self.rows)

    def add_column(self, name: str, cells: pa.ChunkedArray) -> None:
        if self.extras is None:
            self.extras = pa.table({name: cells})
        elif name not in self.extras.column_names:
            self.extras = self.extras.append_column(name, cells)

    def build(self, origin: Origin, unlisted: Sequence[str] = ()) -> Listing:
        """Number the classes, by name unless the source fixes their order, and sort the rows by key."""
        order = []
        rows = []
        rejected = list(self.rejected)
        keys = [row.key for row in self.rows]
        for number in sorted(range(len(keys)), key=keys.__getitem__):
            row = self.rows[number]
            if row.split != "train" and row.oracle is not None:  # only training is kept from the truth
                row = row._replace(verified=row.verified or row.oracle, oracle=None)
            if not row.key.isascii() and row.key.encode(errors="replace").decode() != row.key:
                rejected.append((row.key, "its name is not valid UTF-8"))
            else:
                order.append(number)
                rows.append(row)
        classes = _sorted_classes(rows) if self.classes is None else self.classes
        numbers: dict[str | None, int] = {None: ABSENT} | {name: number for number, name in enumerate(classes)}
        extras = self.extras
        if extras is not None:
            positions = np.array(order, np.int64)
            extras = extras.take(pa.array(positions, mask=positions >= len(extras)))
        return Listing(
            origin=origin,
            classes=classes,
            keys=pa.array((row.key for row in rows), pa.large_string()),
            place=np.fromiter((row.place for row in rows), np.int64),
            split=np.fromiter((SPLITS.index(row.split) for row in rows), np.int8),
            given=np.fromiter((numbers[row.given] for row in rows), np.int32),
            verified=np.fromiter((numbers[row.verified] for row in rows), np.int32),
            oracle=np.fromiter((numbers[row.oracle] for row in rows), np.int32),
            rejected=rejected,
            extras=extras,
            layout=self.layout,
            unlisted=len(unlisted),
            unlisted_examples=list(unlisted[:_EXAMPLES]),
            has_class_list=self.classes is not None,
        )


def _sorted_classes(rows: list[Row]) -> list[str]:
    classes = sorted({name for row in rows for name in (row.given, row.verified, row.oracle) if name is not None})
    return sorted(classes, key=int) if all(re.fullmatch(r"[-+]?\d{1,18}", name) for name in classes) else classes


def check_classes(source: Place, classes: list[str]) -> None:
    if not classes:
        raise FastnoisyError(f"{source} lists no image with a label. Name its label column with --label-column.")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FastnoisyError(
            f"A data set needs 2 to {MAX_CLASSES} classes, and {source} has {len(classes)} ({classes[0]!r} is the "
            "first). Use one folder for each class, or name a label table and its label column."
        )


def first_mentions(rows: Iterable[tuple[int, Row]], position: Callable[[int], tuple[Place, int]]) -> list[int]:
    """Take numbered rows, and return the number of each path's first. Refuse a path whose rows disagree.

    `position` gives a number's file and line.
    """
    seen: dict[str, tuple[int, Row]] = {}
    for number, row in rows:
        first, earlier = seen.setdefault(row.key, (number, row))
        if earlier != row:
            (file, line), (other_file, other_line) = position(first), position(number)
            where = f"lines {line} and {other_line}"
            if other_file != file:
                where = f"line {line}, and {other_file} on line {other_line},"
            raise FastnoisyError(
                f"{file} lists {row.key} on {where} with different labels or splits. Keep one of them."
            )
    return [number for number, _ in seen.values()]


def relative_names(files: list[Place]) -> list[str]:
    """Return the paths from the deepest folder that has them all."""
    shared = posixpath.commonprefix([str(file) for file in files]).rfind("/") + 1
    return [str(file)[shared:] for file in files]


def key_of(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def split_of(cell: str, where: str) -> str:
    if cell and cell.casefold() not in SPLIT_NAMES:
        raise FastnoisyError(f"{where}: {unknown('split', cell, dict.fromkeys(SPLIT_NAMES.values()))}")
    return SPLIT_NAMES[cell.casefold() or "train"]


@lru_cache(MAX_CLASSES)  # which also lets all rows of a class share one string
def class_name(cell: str) -> str | None:
    if whole := re.fullmatch(r"(-?\d+)\.0+", cell):  # how pandas writes an integer column that has gaps
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).split()) or None


def refuse_columns(source: Place, columns: Columns) -> None:
    if columns.are_named:
        raise FastnoisyError(f"Label columns belong to a table, and {source} has none. Name the table's file.")
