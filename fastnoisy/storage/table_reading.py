"""Reading a user's table as rows of text: CSV with any common separator, JSON Lines, or Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import local_copy
from fastnoisy.storage.urls import Place

MAX_LINES_ABOVE_HEADER = 50
_DELIMITERS = ",;\t|"

Records = Iterator[tuple[int, list[str]]]
Choose = Callable[[list[str]], Sequence[str]]


def read_records(source: Place, choose: Choose) -> Records:
    """Yield each row's line number and the cells of the columns that `choose` picks from the table's names.

    A column that the table lacks gives "". Every table has a `path` column, which is how its header is found.
    """
    extension = source.name.rpartition(".")[2].casefold()
    reader = {"parquet": _parquet, "pq": _parquet, "jsonl": _json_lines, "ndjson": _json_lines}.get(extension, _csv)
    return ((line, cells) for line, cells in reader(source, choose) if any(cells))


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
    """Return a JSON or Parquet value as a CSV would hold it."""
    if value is None or value != value:  # NaN is pandas' empty cell
        return ""
    if not isinstance(value, str | int | float):
        raise FastnoisyError(f"{where}: expected text or a number, found {value!r:.60}. A sample has one label.")
    return str(value).strip()


def _places(source: Place, names: list[str], choose: Choose) -> list[int]:
    """Return where each chosen column is, with `len(names)` for one that is absent."""
    if "path" not in names:
        raise FastnoisyError(f"{source} has no `path` column, only {', '.join(names[:12]) or 'nothing'}.")
    wanted = choose(names)
    if repeated := [name for name in wanted if name and names.count(name) > 1]:
        raise FastnoisyError(f"{source} has two columns called {repeated[0]!r}. Rename one of them.")
    return [names.index(name) if name and name in names else len(names) for name in wanted]


def _find_header(source: Place, file: TextIO) -> tuple[int, str, list[str]]:
    """Read up to the first line that has a `path` column. Return its number, its delimiter and its names."""
    for number, line in enumerate(itertools.islice(file, MAX_LINES_ABOVE_HEADER + 1), 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [column_name(cell) for cell in cells]
            if "path" in names and (len(names) > 1 or line.strip() in ("path", '"path"')):
                return number, delimiter, names
    raise FastnoisyError(
        f"{source} has no header with a `path` column in its first {MAX_LINES_ABOVE_HEADER} lines. A table is CSV or "
        "TSV in UTF-8, or a .jsonl or .parquet file, with the columns path and label."
    )


def _csv(source: Place, choose: Choose) -> Records:
    with open_text(source) as file:
        header_line, delimiter, names = _find_header(source, file)
        places = _places(source, names, choose)
        path = names.index("path")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        last_line = header_line
        try:
            for raw in reader:
                line = last_line + 1
                last_line = header_line + reader.line_num
                cells = [cell.strip() for cell in raw]
                if any(cells[len(names) :]):
                    raise FastnoisyError(
                        f"{source}, line {line} has more cells than the header. Quote the cells with a {delimiter!r}."
                    )
                cells += [""] * (len(names) + 1 - len(cells))
                record = [cells[place] for place in places]
                if last_line > line and any("\n" in cell or "\r" in cell for cell in record):
                    raise FastnoisyError(f"{source}, line {line}: a cell runs over several lines. Close its quote.")
                if cells[path].casefold() != "path":  # a header again, as where tables were joined end to end
                    yield line, record
        except csv.Error as error:
            raise FastnoisyError(f"{source}, line {last_line + 1}: {error}. Is a quote left open?") from None


def _json_lines(source: Place, choose: Choose) -> Records:
    """Lines may leave fields out, so a first pass collects the names."""

    def objects(file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
        file.seek(0)
        for line, text in enumerate(file, 1):
            if text.strip():
                yield line, json_object(text, f"{source}, line {line}")

    with open_text(source) as file:
        fields = list(dict.fromkeys(field for _, values in objects(file) for field in values))
        chosen = [[*fields, None][place] for place in _places(source, list(map(column_name, fields)), choose)]
        for line, values in objects(file):
            yield line, [cell_text(values.get(field or ""), f"{source}, line {line}") for field in chosen]


def json_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        if isinstance(values := json.loads(text), dict):
            return values
    except (ValueError, RecursionError) as error:
        raise FastnoisyError(f"{where} is not valid JSON: {error}.") from None
    raise FastnoisyError(f"{where} is not a JSON object.")


def _parquet(source: Place, choose: Choose) -> Records:
    try:
        with local_copy(source) as local, pq.ParquetFile(local) as file:
            fields = file.schema_arrow.names
            line = 0
            chosen = [[*fields, None][place] for place in _places(source, list(map(column_name, fields)), choose)]
            for batch in file.iter_batches(columns=list(filter(None, dict.fromkeys(chosen)))):
                for values in zip(*(batch[f].to_pylist() if f else [None] * len(batch) for f in chosen), strict=True):
                    line += 1
                    yield line, [cell_text(value, f"{source}, row {line}") for value in values]
    except pa.ArrowException as error:
        raise FastnoisyError(f"{source} is not a whole Parquet file: {error}") from None
