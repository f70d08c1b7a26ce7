"""A label table with the columns path, label, and optionally true_label and split."""

import unicodedata
from collections.abc import Iterator
from functools import partial

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources.listing import (
    Columns,
    Listing,
    Row,
    build_listing,
    class_name,
    key_of,
    split_of,
    without_repeats,
)
from fastnoisy.shards.sources.origins import Files
from fastnoisy.storage.table_reading import column_name, read_records
from fastnoisy.storage.urls import Place

_MISSING_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "?"}


def read(source: Place, columns: Columns) -> Listing:
    first_use: dict[str, str] = {}
    table = str(source)  # once, and not for each of a million rows

    def numbered() -> Iterator[tuple[int, Row]]:
        for line, (path, split, given, verified, oracle) in read_records(source, partial(_choose, source, columns)):
            if not path:
                raise FastnoisyError(f"{source}, line {line} has no path. Fill it in, or delete the row.")
            labels = class_name(given), class_name(verified), class_name(oracle)
            for name in labels:
                if name and name not in first_use:
                    first_use[name] = f"line {line}"
            yield line, Row(key_of(path), split_of(split, f"{table}, line {line}"), *labels)

    rows = without_repeats(source, numbered())
    refuse_ambiguous(source, first_use, {row.given for row in rows})
    return build_listing(Files(source.parent), rows)


def label_fields(columns: Columns) -> list[str]:
    """Return the columns of the given, the verified and the oracle label. The oracle's is never also verified."""
    oracle = column_name(columns.oracle or "")
    verified = column_name(columns.verified or ("" if oracle == "true_label" else "true_label"))
    return [column_name(columns.given or "label"), verified, oracle]


def _choose(source: Place, columns: Columns, names: list[str]) -> list[str]:
    fields = label_fields(columns)
    required = [field for field, named in zip(fields, columns.labels, strict=True) if named]
    for name in required + ([] if fields[1] in names else fields[:1]):
        if name not in names:
            raise FastnoisyError(
                f"{source}: {unknown('column', name, filter(None, names))} "
                "Name the label columns with --label-column and --true-label-column."
            )
    return ["path", "split", *fields]


def refuse_ambiguous(source: Place, first_use: dict[str, str], given_names: set[str | None]) -> None:
    """Refuse class names that are probably slips. `first_use` says where each was first seen."""
    spellings: dict[str, str] = {}
    for name, where in first_use.items():
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
            raise FastnoisyError(f"{source}, {where}: the label {name!r} has a control character. Remove it.")
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise FastnoisyError(
                f"{source} has the labels {other!r} ({first_use[other]}) and {name!r} ({where}), which differ "
                "only in letter case. Spell one class one way, and give different classes different names."
            )
        if name.casefold() in _MISSING_MARKERS and name not in given_names:
            raise FastnoisyError(
                f"{source}, {where}: the true label {name!r} is no given label, and may mean that there is none. "
                "Leave such cells empty, or rename the class."
            )
