"""Telling the labels that mean "no label" from the names of classes."""

import re
from collections.abc import Collection

import numpy as np

from fastnoisy.console import say
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.sources.rows import Rows

UNLABELLED_NAMES = frozenset(("unlabelled", "unlabeled", "_unlabelled", "_unlabeled", "no_label", "no label"))
_OF_PROGRAMS = frozenset(("NaN", "nan", "<NA>", "#N/A", "N/A", "n/a", "NULL", "\\N"))
"""As pandas, spreadsheets and databases write an empty cell. The letter case counts."""
_SIGNS = frozenset(("-", "?"))
DOUBTFUL_NAMES = frozenset(("na", "none", "null"))
"""In any letter case. Each is also a real class somewhere: North America, sodium, no defect."""


def find_markers(names: Collection[str], earlier_classes: Collection[str] = ()) -> set[str]:
    """Return those of a source's labels that stand for no label. The classes of an existing data set never do."""
    new = set(names) - set(earlier_classes)
    markers = {name for name in new if name in _OF_PROGRAMS or name.casefold() in UNLABELLED_NAMES}
    doubtful = {name for name in new if name.casefold() in DOUBTFUL_NAMES}
    others = {*names, *earlier_classes} - markers - doubtful - _SIGNS - {"-1"}
    if others not in ({"1"}, {"+1"}):  # two classes are often called -1 and 1
        markers |= new & {"-1"}
    has_symbols = any(len(name) == 1 and not name.isdecimal() for name in others)
    if not has_symbols:  # as in a set of handwritten characters
        markers |= new & _SIGNS
    if len(doubtful) == 1 and len(others) > 1 and all(re.fullmatch(r"0|[1-9]\d*", name) for name in others):
        markers |= doubtful  # R writes NA in a column of numbers
    return markers


def without_markers(rows: Rows, earlier_classes: Collection[str] = ()) -> Rows:
    """Empty the labels that are markers, and say what was decided."""
    counts = _count_rows(rows)
    markers = find_markers(counts, earlier_classes)
    for name in sorted(counts):
        if name in markers:
            say(f"The label {name!r} is read as no label, in {counts[name]} rows. If it is a class, rename it.")
        elif name.casefold() in DOUBTFUL_NAMES and name not in earlier_classes:
            say(f"The label {name!r} is read as a class. If it means no label, add --unlabelled {name}.")
    if not markers:
        return rows
    return rows.relabelled([ABSENT if name in markers else n for n, name in enumerate(rows.names)], rows.names)


def _count_rows(rows: Rows) -> dict[str, int]:
    """Return how many rows have each name, in any of their labels."""
    is_other_oracle = (rows.oracle != rows.given) & (rows.oracle != rows.verified)
    counts = np.zeros(len(rows.names) + 1, np.int64)  # ABSENT counts in the last
    for labels in (rows.given, rows.verified[rows.verified != rows.given], rows.oracle[is_other_oracle]):
        np.add.at(counts, labels, 1)
    return {name: count for name, count in zip(rows.names, counts[:-1].tolist(), strict=True) if count}
