"""What every source is read into: keys with their labels and splits, and the origin of their bytes."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import ABSENT, MAX_CLASSES, SPLITS
from fastnoisy.shards.sources.origins import NOWHERE, Origin
from fastnoisy.storage.urls import Place

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "lost+found")


class Columns(NamedTuple):
    """What the user said of a source: the columns, or fields, of its labels and paths, and its images' folder."""

    given: str | None = None
    verified: str | None = None
    oracle: str | None = None
    path: str | None = None
    image_root: str | None = None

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

    The names are spelt as in the source. Compare them through `table_reading.column_name`.
    """
    layout: str = ""
    """What was read, as a phrase such as "class folders in train/ and val/"."""
    unlisted: int = 0
    """How many of the source's images no row names."""
    unlisted_examples: list[str] = field(default_factory=list)
    has_class_list: bool = False
    """Whether the source itself lists its classes, so that they cannot have been misread."""

    def take(self, rows: np.ndarray) -> "Listing":
        """Return the listing of the numbered rows, in the order given. The classes stay as they are."""
        numbers = {name: getattr(self, name)[rows] for name in ("place", "split", "given", "verified", "oracle")}
        extras = None if self.extras is None else self.extras.take(rows)
        return replace(self, keys=self.keys.take(rows), extras=extras, **numbers)


def build_listing(
    origin: Origin, rows: Iterable[Row], classes: list[str] | None = None, rejected: Iterable[tuple[str, str]] = ()
) -> Listing:
    """Number the classes, by name unless the source fixes their order, and sort the rows by key."""
    usable = []
    rejected = list(rejected)
    for row in sorted(rows, key=lambda row: row.key):
        if row.split != "train" and row.oracle is not None:  # only training is kept from the truth
            row = row._replace(verified=row.verified or row.oracle, oracle=None)
        if not row.key.isascii() and row.key.encode(errors="replace").decode() != row.key:
            rejected.append((row.key, "its name is not valid UTF-8"))
        else:
            usable.append(row)
    has_class_list = classes is not None
    if classes is None:
        classes = sorted({name for row in usable for name in (row.given, row.verified, row.oracle) if name is not None})
        if all(name.isdecimal() for name in classes):
            classes.sort(key=int)
    numbers: dict[str | None, int] = {None: ABSENT} | {name: number for number, name in enumerate(classes)}
    return Listing(
        origin=origin,
        classes=classes,
        keys=pa.array((row.key for row in usable), pa.large_string()),
        place=np.fromiter((row.place for row in usable), np.int64),
        split=np.fromiter((SPLITS.index(row.split) for row in usable), np.int8),
        given=np.fromiter((numbers[row.given] for row in usable), np.int32),
        verified=np.fromiter((numbers[row.verified] for row in usable), np.int32),
        oracle=np.fromiter((numbers[row.oracle] for row in usable), np.int32),
        rejected=rejected,
        has_class_list=has_class_list,
    )


def check_classes(source: Place, classes: list[str]) -> None:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FastnoisyError(
            f"A data set needs 2 to {MAX_CLASSES} classes, and {source} has {len(classes)} ({classes[0]!r} is the "
            "first). Use one folder for each class, or name a label table and its label column."
        )


def without_repeats(source: Place, rows: Iterable[tuple[int, Row]]) -> list[Row]:
    """Take numbered lines. Keep one of those that say the same of a path, and refuse those that disagree."""
    seen: dict[str, tuple[int, Row]] = {}
    for line, row in rows:
        earlier_line, earlier = seen.setdefault(row.key, (line, row))
        if earlier != row:
            raise FastnoisyError(
                f"{source} lists {row.key} on lines {earlier_line} and {line} with different labels or splits. "
                "Keep one of them."
            )
    return [row for _, row in seen.values()]


def key_of(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def split_of(cell: str, where: str) -> str:
    if cell and cell.casefold() not in SPLIT_NAMES:
        raise FastnoisyError(f"{where}: {unknown('split', cell, dict.fromkeys(SPLIT_NAMES.values()))}")
    return SPLIT_NAMES[cell.casefold() or "train"]


@lru_cache(MAX_CLASSES)  # which also lets all rows of a class share one string
def class_name(cell: str) -> str | None:
    if whole := re.fullmatch(r"(\d+)\.0+", cell):  # how pandas writes an integer column that has gaps
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).split()) or None


def is_clutter(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.casefold() in _CLUTTER


def refuse_columns(source: Place, columns: Columns) -> None:
    if any(columns):
        raise FastnoisyError(f"Label columns belong to a table, and {source} has none. Name the table's file.")
