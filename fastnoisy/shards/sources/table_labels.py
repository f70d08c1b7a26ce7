"""Choosing a table's label and split columns, and reading them."""

import re
import shlex
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.format import ABSENT, SPLITS
from fastnoisy.shards.sources.listing import Columns, class_name, split_of
from fastnoisy.shards.sources.markers import DOUBTFUL_NAMES, find_markers
from fastnoisy.shards.sources.names import SPLIT_NAMES
from fastnoisy.shards.sources.rows import first_rows
from fastnoisy.storage.spilling import computed
from fastnoisy.storage.text_table import TextTable, column_name
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place

Where = Callable[[int], str]
"""Names a row's file and line."""

_LABEL_COLUMNS = ("class", "class_name", "classname", "class_id", "classid", "category", "target", "choice")
"""What a label column is usually called, if not `label`. Label Studio's is `choice`."""
_SPLIT_COLUMNS = ("set", "subset", "data_set", "dataset", "partition")
"""These are splits only if all their cells are."""
_ROW_NUMBERS = ("id", "index", "unnamed:_0", "_index_level_0_")
_NOT_ONE_CLASS = ("text", "caption", "prompt", "description", "url", "labels", "tags")
_HOT, _COLD = ("1", "1.0", "True", "TRUE", "true"), ("0", "0.0", "False", "FALSE", "false", "")
_MOST = 0.6
"""The share of rows that shows what a column is, even in a short table with a slip or two."""
_FEW_ROWS = 100
"""In a longer table, a column whose cells mostly differ holds no classes."""
_MOST_MULTI_LABEL = 0.05
"""The share of one-hot rows that may be slips. With more, the table is of another task."""
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
"""The wide forms of ASCII, which East Asian keyboards type."""
_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d.]+([, ]+[\d.]+)+)\s*\]|\{\s*['"].*\}""")


class NoLabelColumnError(FastnoisyError):
    """The table has columns, and it is not clear which has the labels."""


class Labels(NamedTuple):
    names: list[str]
    columns: dict[str, np.ndarray]
    """Those of the given, verified and oracle labels that the table has, as places among the names."""
    used: list[str]
    """The columns that were read."""
    phrase: str
    classes: list[str] | None
    several: list[int]
    """The rows that have several labels."""


def label_fields(columns: Columns) -> list[str]:
    """Return the columns of the given, the verified and the oracle label. The oracle's is never also verified."""
    oracle = column_name(columns.oracle or "")
    verified = column_name(columns.verified or ("" if oracle == "true_label" else "true_label"))
    return [column_name(columns.given or "label"), verified, oracle]


def read_splits(table: TextTable, where: Where) -> np.ndarray | None:
    """Take the split column out of the table, and return its splits. Return None if it has none."""
    candidates = [name for name in _SPLIT_COLUMNS if name in table.columns and name not in table.faults]
    named = [n for n in candidates if all(c.casefold() in SPLIT_NAMES for c in table.column(n).unique().to_pylist())]
    if (name := next((name for name in ("split", *named) if name in table.columns), None)) is None:
        return None
    splits = _convert(table.column(name), lambda cell, row: SPLITS.index(split_of(cell, where(row))))
    del table.columns[name]
    return splits.astype(np.int8)


def read_labels(source: Place, table: TextTable, columns: Columns, where: Where, *, is_one_hot: bool = False) -> Labels:
    """Read a table from which the paths and the splits have been taken."""
    _, verified, oracle = label_fields(columns)
    given = _given_columns(source, table, columns, is_one_hot)
    for name in (*given, *(name for name, said in ((verified, columns.verified), (oracle, columns.oracle)) if said)):
        if name not in table.columns:
            raise FastnoisyError(
                f"{source}: {unknown('column', name, table.columns)} "
                "Name the label columns with --label-column and --true-label-column."
            )
    first_use: dict[str, str] = {}
    numbers: dict[str, int] = {}

    def label(cell: str, row: int) -> int:
        if _LIST.fullmatch(cell):
            raise FastnoisyError(f"{where(row)}: the label {cell:.60} is a list. A sample has one label.")
        if (name := class_name(cell)) is None:
            return ABSENT
        first_use.setdefault(name, where(row).removeprefix(f"{source}, "))
        return numbers.setdefault(name, len(numbers))

    several: list[int] = []
    cells = {}
    if len(given) > 1 or (is_one_hot and given):
        cells["given"], several = _from_one_hot(table, given, where)
        phrase = f"labels from {len(given)} one-hot columns"
    elif given:
        cells["given"] = table.column(given[0])
        phrase = f"labels from the column {table.spellings[given[0]]}"
    else:
        phrase = "no given labels"
    if verified in table.columns:
        phrase += f", verified labels from {table.spellings[verified]}"
        cells["verified"] = table.column(verified)
    if oracle in table.columns:
        cells["oracle"] = table.column(oracle)
    labels = {kind: _convert(column, label) for kind, column in cells.items()}
    used = [name for name in (*given, verified, oracle) if name in table.columns]
    listed = [class_name(cell) or cell for name in used for cell in table.class_lists.get(name, [])]
    if not listed:
        markers = find_markers(first_use, columns.earlier_classes)
        given_names = list(numbers)[: labels["given"].max(initial=ABSENT) + 1] if given else []  # they came first
        refuse_ambiguous(source, {n: line for n, line in first_use.items() if n not in markers}, set(given_names))
    classes = list(dict.fromkeys([*listed, *first_use])) if listed else None
    return Labels(list(numbers), labels, used, phrase, classes, several)


def _convert(cells: pa.ChunkedArray, convert: Callable[[str, int], int]) -> np.ndarray:
    """Convert each distinct cell once, with the first row that has it."""
    distinct, numbers = Texts(cells).numbered()
    values = map(convert, distinct, first_rows(numbers, len(distinct)).tolist())
    return np.fromiter(values, np.int32)[numbers]


def _given_columns(source: Place, table: TextTable, columns: Columns, is_one_hot: bool) -> list[str]:
    """Return the column of the given labels, or their one-hot columns, or none if the table has no others."""
    given, verified, oracle = label_fields(columns)
    if columns.given:
        return [given] if given in table.columns else [column_name(name) for name in columns.given.split(",")]
    others = [name for name in table.columns if name not in (verified, oracle, *_ROW_NUMBERS)]
    flags = [name for name in others if name not in table.faults and _is_binary(table.columns[name])]
    if is_one_hot and flags == others:
        return flags
    if given in others:
        return [given]
    usual = [name for name in others if name in table.class_lists] or [n for n in others if n in _LABEL_COLUMNS]
    if verified in table.columns:  # a given label is optional then, and `category` may be a coarser one
        truths = set(table.column(verified).unique().to_pylist()) - {""}
        usual = [name for name in usual if not truths or truths & set(table.column(name).unique().to_pylist())]
        if not usual:
            return []
    if len(usual) == 1:
        return usual
    if len(flags) > 1 and flags == others and _most_rows_are_hot(table, flags):
        return flags
    if not others:
        return []
    if len(others) == 1 and others[0] not in _NOT_ONE_CLASS:
        distinct = len(table.column(others[0]).unique())
        if distinct <= max(len(table.lines) / 2, _FEW_ROWS):
            return others
    one_hot = f" For one-hot columns: --label-column {shlex.quote(','.join(flags))}." if len(flags) > 1 else ""
    raise NoLabelColumnError(
        f"{source}: {unknown('column', given, others)} "
        f"Name the label columns with --label-column and --true-label-column.{one_hot}"
    )


def _is_binary(cells: pa.ChunkedArray) -> bool:
    """A few other cells are slips, which are reported with their lines."""
    return _is_among(cells, *_HOT, *_COLD).sum() >= _MOST * len(cells)


def _is_among(cells: pa.ChunkedArray, *texts: str) -> np.ndarray:
    wanted = pa.array([text or None for text in texts], cells.type)  # an empty cell is null
    return computed(cells, lambda block: pc.is_in(block, wanted))


def _most_rows_are_hot(table: TextTable, names: list[str]) -> bool:
    """Otherwise the columns are flags, such as is_blurry, of which one may be the label."""
    is_hot = np.zeros(len(table.lines), bool)
    for name in names:
        is_hot |= _is_among(table.columns[name], *_HOT)
    return is_hot.sum() >= _MOST * len(is_hot)


def _from_one_hot(table: TextTable, names: list[str], where: Where) -> tuple[pa.ChunkedArray, list[int]]:
    """Return each row's class, which is empty if it has none or several, and the rows that have several."""
    counts = np.zeros(len(table.lines), np.int32)
    chosen = np.zeros(len(table.lines), np.int32)
    for number, name in enumerate(names, 1):
        table.check(name)
        cells = table.columns[name]
        if len(slips := np.flatnonzero(~_is_among(cells, *_HOT, *_COLD))):
            row = int(slips[0])
            raise FastnoisyError(f"{where(row)}: the one-hot column {name!r} has {cells[row]}. Write 0 or 1.")
        is_hot = _is_among(cells, *_HOT)
        counts += is_hot
        chosen[is_hot] = number
    several = np.flatnonzero(counts > 1).tolist()
    if len(several) > _MOST_MULTI_LABEL * len(counts):
        raise FastnoisyError(
            f"{where(several[0])} has several labels, as {len(several)} of the {len(counts)} rows do. A sample has one "
            "label. Name the columns that exclude each other: --label-column A,B,C. "
            "One column gives the classes 0 and 1."
        )
    classes = pa.array(["", *(table.spellings[name] for name in names)], pa.large_string())
    return pa.chunked_array([classes.take(np.where(counts == 1, chosen, 0))]), several


def _without_slips(name: str) -> str:
    narrow = name if name.isascii() else name.translate(_FULL_WIDTH)
    return narrow.casefold().removesuffix(".") if len(narrow) > 2 else narrow.casefold()


def refuse_ambiguous(source: Place, first_use: dict[str, str], given_names: set[str]) -> None:
    """Refuse class names that are probably slips. `first_use` says where each was first seen."""
    spellings: dict[str, str] = {}
    for name, where in first_use.items():
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise FastnoisyError(f"{source}, {where}: the label {name!r} has a control character. Remove it.")
        if (other := spellings.setdefault(_without_slips(name), name)) != name:
            raise FastnoisyError(
                f"{source} has the labels {other!r} ({first_use[other]}) and {name!r} ({where}), which differ "
                "only in letter case, width or a full stop. Spell one class one way, and give different classes "
                "different names."
            )
        if name.casefold() in DOUBTFUL_NAMES and name not in given_names:
            raise FastnoisyError(
                f"{source}, {where}: the true label {name!r} is no given label, and may mean that there is none. "
                "Leave such cells empty, or rename the class."
            )
