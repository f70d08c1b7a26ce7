"""Writing CSV in which a path or a class name stays text, and reading such cells back."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

_LIKE_A_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{cell}" if _LIKE_A_FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell) else cell


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Cells with a semicolon or a tab are quoted too, because a spreadsheet may split at those."""
    plain = csv.writer(file, lineterminator="\n")
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    plain.writerow(header)
    for row in rows:
        cells = [as_text(cell) if isinstance(cell, str) else cell for cell in row]
        needs_quotes = any(";" in cell or "\t" in cell or "\r" in cell for cell in cells if isinstance(cell, str))
        (quoted if needs_quotes else plain).writerow(cells)
