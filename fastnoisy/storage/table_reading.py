"""Reading a user's table as text: CSV with any common separator, JSON Lines, a JSON array, or Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place

MAX_LINES_ABOVE_HEADER = 50
MAX_COLUMNS = 10_000
PARQUET_ENDINGS = (".parquet", ".pq")
TEXT = pa.large_string()
_DELIMITERS = ",;\t|"
_BATCH_CELLS = 100_000
"""Cells are held as Python strings, at ten times their size, only until there are this many."""
_END = "\uffff"
"""A line that is put after a CSV's last. It ends up inside a cell if a quote is left open. No text has it."""


class NoKeyColumnError(FastnoisyError):
    """The file has none of the columns by which a table is known. `start` is its first line, or its names."""

    def __init__(self, message: str, start: str = "") -> None:
        super().__init__(message)
        self.start = start


@dataclass
class TextTable:
    """A table's cells as trimmed strings, with null for an empty one. Columns go by their `column_name`."""

    lines: np.ndarray
    """Each row's line number."""
    columns: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """Why a column cannot serve as paths or labels. That matters only if it is asked for."""
    class_lists: dict[str, list[str]] = field(default_factory=dict)
    """The classes of Hugging Face's ClassLabel columns, whose cells hold the names in place of the numbers."""

    def add(self, source: Place, spelling: str, cells: pa.ChunkedArray) -> None:
        name = column_name(spelling)
        if name in self.columns:
            self.faults[name] = f"{source} has two columns called {name!r}. Rename one of them."
        elif name:
            trimmed = pc.utf8_trim_whitespace(cells)
            self.columns[name] = pc.if_else(pc.equal(trimmed, ""), None, trimmed)
            self.spellings[name] = spelling.strip()

    def column(self, name: str) -> pa.ChunkedArray:
        """Return the cells with "" for an empty one. A column that the table lacks is empty."""
        if name in self.faults:
            raise FastnoisyError(self.faults[name])
        return self.columns.get(name, pa.chunked_array([pa.nulls(len(self.lines), TEXT)])).fill_null("")


def read_table(source: Place, keys: Sequence[str]) -> TextTable:
    """Read a table that has one of the columns `keys`, which is how its header is found."""
    name = source.name.casefold()
    if name.endswith(PARQUET_ENDINGS):
        with open_parquet(source) as file:
            table = parquet_text(source, file)
    else:
        table = _json(source) if name.endswith((".jsonl", ".ndjson", ".json")) else _csv(source, keys)
    if table.columns.keys().isdisjoint(keys):
        names = ", ".join(list(table.columns)[:12]) or "nothing"
        raise NoKeyColumnError(f"{source} has no `{keys[0]}` column, only {names}.", names)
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
        raise FastnoisyError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def cell_text(value: Any, where: str) -> str:
    """Return a JSON value as a CSV would hold it."""
    if isinstance(value, list | dict):
        raise FastnoisyError(_not_one_value(where, f"{value!r:.60}"))
    return "" if value is None or value != value else str(value).strip()  # NaN is pandas' empty cell


def text_array(cells: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(cells, TEXT)
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, and UTF-8 cannot
        return pa.array([cell and cell.encode(errors="backslashreplace") for cell in cells], TEXT)


def json_object(text: str | bytes, where: str) -> dict[str, Any]:
    return _as_object(_parse_json(text, where), where)


def _not_one_value(where: str, found: str) -> str:
    return f"{where}: expected text or a number, found {found}. A sample has one label."


def _from_rows(source: Place, header: list[str], rows: Iterator[tuple[int, list[str]]]) -> TextTable:
    if len(header) > MAX_COLUMNS:
        raise FastnoisyError(f"{source} has more than {MAX_COLUMNS} columns. Keep those of the paths and the labels.")
    lines = [np.empty(0, np.int64)]
    chunks: list[list[pa.Array]] = [[] for _ in header]
    while batch := list(itertools.islice(rows, _BATCH_CELLS // max(len(header), 1))):
        lines.append(np.array([line for line, _ in batch]))
        for chunk, cells in zip(chunks, zip(*(row for _, row in batch), strict=True), strict=True):
            chunk.append(text_array(cells))
    table = TextTable(np.concatenate(lines))
    for spelling, chunk in zip(header, chunks, strict=True):
        table.add(source, spelling, pa.chunked_array(chunk, TEXT))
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
    with open_text(source) as file:
        start = list(itertools.islice(file, MAX_LINES_ABOVE_HEADER + 1))
        header_line, delimiter, header = _find_header(source, start, keys)
        body = itertools.chain(start[header_line:], file, [_END])
        table = _from_rows(source, header, _csv_rows(source, body, header_line, delimiter, header))
    for name, cells in table.columns.items():
        if (row := pc.index(pc.match_substring_regex(cells, "[\r\n]"), True).as_py()) >= 0:
            table.faults[name] = f"{source}, line {table.lines[row]}: a cell runs over several lines. Close its quote."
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
            is_header = cells[1:] == header[1:] and cells[0].strip('\ufeff"') == header[0]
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
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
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
            faults[name] = _not_one_value(f"{source}, line {line}", f"{value!r:.60}")
        return ""

    with open_text(source) as file:
        header = list(dict.fromkeys(name for _, values in _json_objects(source, file) for name in values))
        file.seek(0)
        objects = _json_objects(source, file)
        rows = ((line, [text(line, name, values.get(name)) for name in header]) for line, values in objects)
        table = _from_rows(source, header, rows)
    table.faults |= {column_name(name): fault for name, fault in faults.items()}
    return table


@contextmanager
def open_parquet(source: Place) -> Iterator[pq.ParquetFile]:
    """Open it for reading a page at a time. By default pyarrow loads whole row groups, of any size."""
    with local_copy(source) as local:
        try:
            with pq.ParquetFile(local, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # pyarrow's own have no number
                raise
            raise FastnoisyError(f"{source} is not a whole Parquet file: {error}") from None


def parquet_text(source: Place, file: pq.ParquetFile) -> TextTable:
    """Read the columns of text and numbers. Lists and bytes, which may be huge, are left unread."""
    table = TextTable(np.arange(1, file.metadata.num_rows + 1))
    class_lists = _class_lists(file.schema_arrow)
    for column in file.schema_arrow:
        name = column_name(column.name)
        if pa.types.is_nested(column.type) or "binary" in str(column.type) or "extension" in str(column.type):
            table.add(source, column.name, pa.chunked_array([pa.nulls(len(table.lines), TEXT)]))
            table.faults[name] = _not_one_value(f"{source}, column {column.name}", str(column.type))
            continue
        cells = file.read([column.name], use_threads=False).column(0)
        if column.name in class_lists and pa.types.is_integer(cells.type):
            table.class_lists[name] = class_lists[column.name]
            if (pc.max(cells).as_py() or 0) >= len(table.class_lists[name]):
                raise FastnoisyError(f"{source}: the column {column.name} has numbers past its list of class names.")
            cells = text_array(table.class_lists[name]).take(pc.if_else(pc.less(cells, 0), None, cells))
        elif pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        elif pa.types.is_boolean(cells.type):
            cells = pc.if_else(cells, "True", "False")
        table.add(source, column.name, cells.cast(TEXT))
    return table


def _class_lists(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names that Hugging Face's `datasets` keeps in the schema, by column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
