"""Telling the labels that mean "no label" from the names of classes."""

import re
from collections import Counter
from collections.abc import Collection

from fastnoisy.console import say
from fastnoisy.shards.sources.listing import Row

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


def without_markers(rows: list[Row], earlier_classes: Collection[str] = ()) -> list[Row]:
    """Empty the labels that are markers, and say what was decided."""
    counts = Counter(name for row in rows for name in {row.given, row.verified, row.oracle} if name is not None)
    markers = find_markers(counts, earlier_classes)
    for name in sorted(counts):
        if name in markers:
            say(f"The label {name!r} is read as no label, in {counts[name]} rows. If it is a class, rename it.")
        elif name.casefold() in DOUBTFUL_NAMES and name not in earlier_classes:
            say(f"The label {name!r} is read as a class. If it means no label, add --unlabelled {name}.")
    if not markers:
        return rows
    labels = {name: None if name in markers else name for name in (None, *counts)}
    return [Row(r.key, r.split, labels[r.given], labels[r.verified], labels[r.oracle], r.place) for r in rows]
