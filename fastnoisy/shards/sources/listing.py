"""What every source is read into: keys with their labels and splits, and the origin of their bytes."""

import posixpath
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import ABSENT, MAX_CLASSES, TRAIN
from fastnoisy.shards.sources.names import SPLIT_NAMES
from fastnoisy.shards.sources.origins import Origin
from fastnoisy.shards.sources.rows import LABELS, Rows
from fastnoisy.storage import spilling
from fastnoisy.storage.texts import Texts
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


@dataclass(frozen=True)
class Listing:
    """A source's samples. A row whose given and verified labels are both ABSENT is unlabelled.

    The keys and the extras may be spilled to disk, so pick rows of them with `storage.spilling`.
    """

    origin: Origin
    classes: list[str]
    keys: pa.ChunkedArray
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
        extras = None if self.extras is None else spilling.take(self.extras, rows)
        return replace(self, keys=spilling.take_cells(self.keys, rows), extras=extras, **numbers)


@dataclass
class Draft:
    """What a reader has found, before it is numbered and sorted."""

    rows: Rows
    layout: str
    classes: list[str] | None = None
    """In the source's own order, if it has one."""
    rejected: list[tuple[str, str]] = field(default_factory=list)
    extras: pa.Table | None = None
    """For the first rows. Those that were added later have no cells."""
    mentions: np.ndarray | None = None
    """Where each row stood in its table, if the rows have been sorted."""

    @property
    def has_labels(self) -> bool:
        return bool(self.rows.names_in("given", "verified"))

    def named_keys(self) -> Texts:
        """Return the keys of the rows, and the rejected ones."""
        return self.rows.keys + Texts.of(key for key, _ in self.rejected)

    def add_column(self, name: str, cells: pa.ChunkedArray) -> None:
        if self.extras is None:
            self.extras = pa.table({name: cells})
        elif name not in self.extras.column_names:
            self.extras = self.extras.append_column(name, cells)

    def build(self, origin: Origin, unlisted: Texts | None = None) -> Listing:
        """Number the classes, by name unless the source fixes their order, and sort the rows by key."""
        is_unicode = self.rows.keys.is_unicode()
        misspelt = [(key, "its name is not valid UTF-8") for key in self.rows.keys.filter(~is_unicode).sorted()]
        order = self.rows.keys.order()
        order = order[is_unicode[order]]
        rows = _with_truth_outside_train(self.rows.take(order))
        used = rows.names_in(*LABELS)
        classes = _sorted_classes(used) if self.classes is None else [*self.classes, *sorted(used - {*self.classes})]
        numbers = {name: number for number, name in enumerate(classes)}
        rows = rows.relabelled([numbers.get(name, ABSENT) for name in rows.names], classes)
        extras = self.extras
        if extras is not None:
            extras = spilling.take(_padded(extras, len(self.rows)), order)
        return Listing(
            origin=origin,
            classes=classes,
            keys=rows.keys.as_strings(),
            place=rows.place,
            split=rows.split,
            given=rows.given,
            verified=rows.verified,
            oracle=rows.oracle,
            rejected=self.rejected + misspelt,
            extras=extras,
            layout=self.layout,
            unlisted=len(unlisted or ()),
            unlisted_examples=unlisted.between(0, _EXAMPLES) if unlisted else [],
            has_class_list=self.classes is not None,
        )


def _with_truth_outside_train(rows: Rows) -> Rows:
    """Only training is kept from the truth."""
    is_known = (rows.split != TRAIN) & (rows.oracle != ABSENT)
    return rows.with_columns(
        verified=np.where(is_known & (rows.verified == ABSENT), rows.oracle, rows.verified),
        oracle=np.where(is_known, ABSENT, rows.oracle),
    )


def _padded(table: pa.Table, count: int) -> pa.Table:
    if len(table) == count:
        return table
    blank = pa.table([spilling.nulls(count - len(table), kind) for kind in table.schema.types], schema=table.schema)
    return pa.concat_tables([table, blank])


def _sorted_classes(names: set[str]) -> list[str]:
    classes = sorted(names)
    return sorted(classes, key=int) if all(re.fullmatch(r"[-+]?\d{1,18}", name) for name in classes) else classes


def check_classes(source: Place, classes: list[str]) -> None:
    if not classes:
        raise FastnoisyError(f"{source} lists no image with a label. Name its label column with --label-column.")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FastnoisyError(
            f"A data set needs 2 to {MAX_CLASSES} classes, and {source} has {len(classes)} ({classes[0]!r} is the "
            "first). Use one folder for each class, or name a label table and its label column."
        )


def relative_names(files: list[Place]) -> list[str]:
    """Return the paths from the deepest folder that has them all."""
    shared = posixpath.commonprefix([str(file) for file in files]).rfind("/") + 1
    return [str(file)[shared:] for file in files]


def key_of(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def keys_of(paths: Texts) -> Texts:
    return paths.map(key_of, changes=r"\\|//|(^|/)\.{0,2}$|(^|/)\.\.?/")


def split_of(cell: str, where: str) -> str:
    if cell and cell.casefold() not in SPLIT_NAMES:
        raise FastnoisyError(f"{where}: {unknown('split', cell, dict.fromkeys(SPLIT_NAMES.values()))}")
    return SPLIT_NAMES[cell.casefold() or "train"]


@lru_cache(MAX_CLASSES)
def class_name(cell: str) -> str | None:
    if whole := re.fullmatch(r"(-?\d+)\.0+", cell):  # how pandas writes an integer column that has gaps
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).split()) or None


def refuse_columns(source: Place, columns: Columns) -> None:
    if columns.are_named:
        raise FastnoisyError(f"Label columns belong to a table, and {source} has none. Name the table's file.")
