"""Results as text for a terminal, or as JSON."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

from rich import box
from rich.table import Table

from fastnoisy.console import plain_console

_MOST_CLASSES = 40
"""Rows that still fit on a screen."""


def show(result: Any, as_json: bool, printer: Callable[[Any], None]) -> None:
    """Print a command's result, from rank 0 alone."""
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(result))
    else:
        printer(result)


def print_line(text: str) -> None:
    plain_console().print(text, soft_wrap=True)


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for name in header[1:]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*(as_text(cell) for cell in row))
    console = plain_console()
    console.width = max(console.width, console.measure(table, options=console.options.update_width(200)).maximum)
    console.print(table, crop=False)


def as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.1%}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "-" if cell is None else cell if cell.isprintable() else repr(cell)


def print_classes(header: list[str], rows: list[tuple[Any, ...]]) -> None:
    print_table(header, rows[:_MOST_CLASSES])
    if len(rows) > _MOST_CLASSES:
        print_line(f"--json lists the other {len(rows) - _MOST_CLASSES:,} classes.")
