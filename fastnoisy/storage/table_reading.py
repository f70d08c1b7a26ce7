"""Reading a user's table as text: CSV with any common separator, JSON Lines, a JSON array, or Parquet."""

import csv
import itertools
import json
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.parquet_reading import PARQUET_ENDINGS, open_parquet, parquet_text
from fastnoisy.storage.spilling import Spill, computed
from fastnoisy.storage.text_table import (
    MAX_ROWS,
    TEXT,
    NoKeyColumnError,
    NotATableError,
    TextTable,
    cell_text,
    check_row_count,
    column_name,
    not_one_value,
    text_array,
    trimmed,
)
from fastnoisy.storage.urls import Place

MAX_LINES_ABOVE_HEADER = 50
MAX_COLUMNS = 10_000
_DELIMITERS = ",;\t|"
_BATCH_CELLS = 100_000
"""Cells are held as Python strings, at ten times their size, only until there are this many."""
_END = "\uffff"
"""A line that is put after a CSV's last. It ends up inside a cell if a quote is left open. No text has it."""


def read_table(source: Place, keys: Sequence[str]) -> TextTable:
    """Read a table that has one of the columns `keys`, which is how its header is found."""
    name = source.name.casefold()
    if name.endswith(PARQUET_ENDINGS):
        with open_parquet(source) as file:
            table = parquet_text(source, file)
    else:
        table = _json(source) if name.endswith((".jsonl", ".ndjson", ".json")) else _csv(source, keys)
    if table.columns.keys().isdisjoint(keys):
        names = ", ".join(list(table.columns)[:12])
        raise NoKeyColumnError(f"{source} has no `{keys[0]}` column, only {names or 'nothing'}.", names)
    return table


def read_records(source: Place, choose: Callable[[list[str]], Sequence[str]]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and the cells of the columns that `choose` picks from the table's names.

    The table must have a `path` column. A column that it lacks gives "".
    """
    table = read_table(source, ["path"])
    chosen = [table.column(name).to_pylist() for name in choose(list(table.columns))]
    return ((line, cells) for line, *cells in zip(table.lines.tolist(), *chosen, strict=True) if any(cells))


@contextmanager
def open_text(path: Place) -> Iterator[TextIO]:
    try:
        with local_copy(path) as local, local.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise NotATableError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None


@contextmanager
def open_lines(path: Place) -> Iterator[TextIO]:
    """Open a table or a list, unless it has too many lines. They are counted far sooner than they are parsed."""
    with open_text(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_ROWS:
            count = 0
            while chunk := file.buffer.read(2**20):
                count += chunk.count(b"\n")
                check_row_count(path, count, "lines")
            file.seek(0)
        yield file


def json_object(text: str | bytes, where: str) -> dict[str, Any]:
    return _as_object(_parse_json(text, where), where)


def _from_rows(source: Place, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> TextTable:
    if len(header) > MAX_COLUMNS:
        raise FastnoisyError(f"{source} has more than {MAX_COLUMNS} columns. Keep those of the paths and the labels.")
    lines = array("i")
    numbers = list(map(str, range(len(header))))  # the names may repeat
    spill = Spill()
    spill.add(pa.schema(dict.fromkeys(numbers, TEXT)).empty_table())
    while batch := list(itertools.islice(rows, _BATCH_CELLS // max(len(header), 1))):
        lines.extend([line for line, _ in batch])
        columns = zip(*(row for _, row in batch), strict=True)
        spill.add(pa.table([trimmed(text_array(cells)) for cells in columns], numbers))
    table = TextTable(np.asarray(lines))
    for spelling, cells in zip(header, spill.finish().columns, strict=True):
        table.add(source, spelling, cells)
    return table


def _find_header(source: Place, lines: list[str], keys: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the number, delimiter and cells of the widest line with a key column. A title above it is narrower."""
    candidates = []
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        if any(column_name(cell) in keys for cell in cells):
            candidates.append((number, delimiter, cells))
    if not candidates:
        raise NoKeyColumnError(
            f"{source} has no header with a `{keys[0]}` column in its first {MAX_LINES_ABOVE_HEADER} lines. A table is "
            "CSV or TSV in UTF-8, or a .jsonl or .parquet file, with the columns path and label.",
            next((line.strip() for line in lines if line.strip()), ""),
        )
    return max(candidates, key=lambda candidate: sum(map(bool, candidate[2])))


def _csv(source: Place, keys: Sequence[str]) -> TextTable:
    with open_lines(source) as file:
        start = list(itertools.islice(file, MAX_LINES_ABOVE_HEADER + 1))
        header_line, delimiter, header = _find_header(source, start, keys)
        body = itertools.chain(start[header_line:], file, [_END])
        table = _from_rows(source, header, _csv_rows(source, body, header_line, delimiter, header))
    for name, cells in table.columns.items():
        has_break = computed(cells, lambda block: pc.match_substring_regex(block, "[\r\n]").fill_null(False))
        if len(lines := table.lines[has_break]):
            table.faults[name] = f"{source}, line {lines[0]}: a cell runs over several lines. Close its quote."
    return table


def _csv_rows(
    source: Place, body: Iterable[str], header_line: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    width = len(header)
    last_line = header_line
    try:
        for cells in reader:
            line = last_line + 1
            last_line = header_line + reader.line_num
            if cells and cells[-1].endswith(_END):
                if cells != [_END]:
                    raise FastnoisyError(f"{source}, line {line}: a cell runs to the end of the file. Close its quote.")
                return
            if len(cells) != width:
                if any(cell.strip() for cell in cells[width:]):
                    raise FastnoisyError(
                        f"{source}, line {line} has more cells than the header. Quote the cells with a {delimiter!r}."
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            # The header comes again where tables were joined end to end, perhaps with its byte order mark.
            is_header = cells[0].strip('\ufeff"') == header[0] and cells[1:] == header[1:]
            if not is_header and "".join(cells).strip(" \t-=:`"):  # nor is a rule or a code fence a row
                yield line, cells
    except csv.Error as error:
        raise FastnoisyError(f"{source}, line {last_line + 1}: {error}. Is a quote left open?") from None


def _parse_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FastnoisyError(f"{where} is not valid JSON: {error}.") from None


def _as_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FastnoisyError(f"{where} is not a JSON object.")
    return value


def _json_objects(source: Place, file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects of JSON Lines with their lines, or those of an array with their positions."""
    start = file.read(4096).lstrip()
    file.seek(0)
    is_array = start.startswith("[")
    if source.name.casefold().endswith(".json") and not is_array and not re.match(r"{.*}\s*\n\s*{", start):
        raise NotATableError(
            f"{source} is no list of JSON objects. If it is COCO's, its boxes give an image no one class. "
            "Write a table with the columns path and label."
        )
    if is_array:
        for number, value in enumerate(_parse_json(file.read(), str(source)), 1):
            yield number, _as_object(value, f"{source}, item {number}")
    else:
        for line, text in enumerate(file, 1):
            if text.strip():
                yield line, json_object(text, f"{source}, line {line}")


def _json(source: Place) -> TextTable:
    """Objects may leave fields out, so a first pass collects the names."""
    faults: dict[str, str] = {}

    def text(line: int, name: str, value: Any) -> str:
        if not isinstance(value, list | dict):
            return cell_text(value, "")
        if name not in faults:
            faults[name] = not_one_value(f"{source}, line {line}", f"{value!r:.60}")
        return ""

    with open_lines(source) as file:
        header = list(dict.fromkeys(name for _, values in _json_objects(source, file) for name in values))
        file.seek(0)
        objects = _json_objects(source, file)
        rows = ((line, [text(line, name, values.get(name)) for name in header]) for line, values in objects)
        table = _from_rows(source, header, rows)
    table.faults |= {column_name(name): fault for name, fault in faults.items()}
    return table
