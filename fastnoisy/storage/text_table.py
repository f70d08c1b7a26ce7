"""A user's table as columns of text, whatever file it came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.spilling import nulls
from fastnoisy.storage.urls import Place

TEXT = pa.large_string()
MAX_ROWS = 250_000_000
"""Of a table, a source or a data set. At 150 bytes a row, the first rank of `shard` then needs 40 GB of memory."""


class NotATableError(FastnoisyError):
    """The file is no table at all, as against a table with a faulty row."""


class NoKeyColumnError(NotATableError):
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
        """Take cells that are `trimmed`."""
        name = column_name(spelling)
        if name in self.columns:
            self.faults[name] = f"{source} has two columns called {name!r}. Rename one of them."
        elif name:
            self.columns[name] = cells
            self.spellings[name] = spelling.strip()

    def check(self, name: str) -> None:
        if name in self.faults:
            raise FastnoisyError(self.faults[name])

    def column(self, name: str) -> pa.ChunkedArray:
        """Return the cells with "" for an empty one. A column that the table lacks is empty."""
        self.check(name)
        cells = self.columns[name] if name in self.columns else nulls(len(self.lines), TEXT)
        return cells.fill_null("") if cells.null_count else cells


def trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def check_row_count(source: object, count: int, what: str = "rows") -> None:
    if count > MAX_ROWS:
        raise FastnoisyError(
            f"{source} has {count:,} {what} or more, and the limit is {MAX_ROWS:,}. Divide it into several data sets."
        )


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def cell_text(value: Any, where: str) -> str:
    """Return a JSON value as a CSV would hold it."""
    if isinstance(value, list | dict):
        raise FastnoisyError(not_one_value(where, f"{value!r:.60}"))
    return "" if value is None or value != value else str(value).strip()  # NaN is pandas' empty cell


def text_array(cells: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(cells, TEXT)
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, and UTF-8 cannot
        return pa.array([cell and cell.encode(errors="backslashreplace") for cell in cells], TEXT)


def not_one_value(where: str, found: str) -> str:
    return f"{where}: expected text or a number, found {found}. A sample has one label."
