"""A CSV label table with the columns path, label, and optionally true_label and split."""

import csv
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.shards.sources.listing import SPLIT_NAMES, Listing, Row, build_listing, open_text

MAX_LINES_ABOVE_HEADER = 50
_DELIMITERS = ",;\t|"
_MISSING_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "?"}


def read(source: Path, label_column: str | None, true_label_column: str | None) -> Listing:
    rows: dict[str, tuple[int, Row]] = {}
    first_use: dict[str, int] = {}
    with open_text(source) as file:
        for line, cells in _records(source, file, label_column, true_label_column):
            row = _parse(cells, f"{source}, line {line}")
            earlier_line, earlier = rows.setdefault(row.key, (line, row))
            if earlier != row:
                raise FastnoisyError(
                    f"{source} lists {row.key} on lines {earlier_line} and {line} with different labels or splits. "
                    "Keep one of them."
                )
            for name in filter(None, (row.given, row.verified)):
                first_use.setdefault(name, line)
    _refuse_ambiguous(source, first_use, {row.given for _, row in rows.values()})
    return build_listing(source, source.parent, (row for _, row in rows.values()))


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def _find_header(source: Path, file: TextIO) -> tuple[int, str, list[str]]:
    """Read up to the first line that has a `path` column. Return its number, its delimiter and its names."""
    for number, line in enumerate(itertools.islice(file, MAX_LINES_ABOVE_HEADER + 1), 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [_column_name(cell) for cell in cells]
            if "path" in names and len(names) > 1:
                return number, delimiter, names
    raise FastnoisyError(
        f"{source} has no header with a `path` column in its first {MAX_LINES_ABOVE_HEADER} lines. A label table is "
        "CSV in UTF-8, with the columns path, label, and optionally true_label and split."
    )


def _records(
    source: Path, file: TextIO, label_column: str | None, true_label_column: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its path, label, true label and split, with "" for none."""
    header_line, delimiter, names = _find_header(source, file)
    wanted = [
        _column_name(name) for name in ("path", label_column or "label", true_label_column or "true_label", "split")
    ]
    required = [wanted[1]] if label_column or wanted[2] not in names else []
    for name in required + ([wanted[2]] if true_label_column else []):
        if name not in names:
            raise FastnoisyError(
                f"{source}: {unknown('column', name, filter(None, names))} "
                "Name the label columns with --label-column and --true-label-column."
            )
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise FastnoisyError(f"{source} has two columns called {repeated[0]!r}. Rename one of them.")
    places = [names.index(name) if name in names else len(names) for name in wanted]
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    last_line = header_line
    try:
        for raw in reader:
            line, last_line = last_line + 1, header_line + reader.line_num
            cells = [cell.strip() for cell in raw]
            if any(cells[len(names) :]):
                raise FastnoisyError(
                    f"{source}, line {line} has more cells than the header. Quote the cells with a {delimiter!r}."
                )
            cells += [""] * (len(names) + 1 - len(cells))
            record = [cells[place] for place in places]
            if last_line > line and any("\n" in cell or "\r" in cell for cell in record):
                raise FastnoisyError(f"{source}, line {line}: a cell runs over several lines. Close its quote.")
            is_header = _column_name(record[0]) == "path"  # as where tables were joined end to end
            if any(record) and not is_header:
                yield line, record
    except csv.Error as error:
        raise FastnoisyError(f"{source}, line {last_line + 1}: {error}. Is a quote left open?") from None


def _parse(cells: list[str], where: str) -> Row:
    path, given, verified, split = cells
    if not path:
        raise FastnoisyError(f"{where} has no path. Fill it in, or delete the row.")
    if split and split.casefold() not in SPLIT_NAMES:
        raise FastnoisyError(f"{where}: {unknown('split', split, dict.fromkeys(SPLIT_NAMES.values()))}")
    key = posixpath.normpath(path.replace("\\", "/"))
    return Row(key, SPLIT_NAMES[split.casefold() or "train"], _class_name(given), _class_name(verified))


def _class_name(cell: str) -> str | None:
    if whole := re.fullmatch(r"(\d+)\.0+", cell):  # how pandas writes an integer column that has gaps
        return whole[1]
    return " ".join(unicodedata.normalize("NFC", cell).split()) or None


def _refuse_ambiguous(source: Path, first_use: dict[str, int], given_names: set[str | None]) -> None:
    spellings: dict[str, str] = {}
    for name, line in first_use.items():
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise FastnoisyError(f"{source}, line {line}: the label {name!r} has a control character. Remove it.")
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise FastnoisyError(
                f"{source} has the labels {other!r} (line {first_use[other]}) and {name!r} (line {line}), which differ "
                "only in letter case. Spell one class one way, and give different classes different names."
            )
        if name.casefold() in _MISSING_MARKERS and name not in given_names:
            raise FastnoisyError(
                f"{source}, line {line}: the true label {name!r} is no given label, and may mean that there is none. "
                "Leave such cells empty, or rename the class."
            )
