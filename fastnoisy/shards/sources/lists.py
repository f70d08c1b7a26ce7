"""The one reader of the layouts that are text lists of `path` or `path number`."""

from array import array
from collections.abc import Iterator

import numpy as np

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import MAX_CLASSES
from fastnoisy.shards.sources.rows import Rows, first_mentions
from fastnoisy.storage.table_reading import open_lines
from fastnoisy.storage.texts import Texts
from fastnoisy.storage.urls import Place


def lines(path: Place) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    if not path.is_file():
        raise FastnoisyError(f"The source has a known layout, but lacks {path}.")
    with open_lines(path) as file:
        yield from ((number, line) for number, line in enumerate(map(str.strip, file), 1) if line)


def class_names(path: Place) -> list[str]:
    names = [line for _, line in lines(path)]
    if len(set(names)) < len(names):
        raise FastnoisyError(f"{path} names a class twice. Give each class its own name.")
    return names


def labels(path: Place, classes: list[str] | None) -> Rows:
    """Return the paths with their given labels, sorted. Without `classes`, the number is the name."""
    return _read(path, classes, None)[0]


def labels_by_path(path: Place, classes: list[str] | None, *, header: str | None = None) -> dict[str, str]:
    """Return each path's class name, in the list's order. This is for lists that are known to be short."""
    rows, numbers = _read(path, classes, header)
    rows = rows.take(np.argsort(numbers))
    return {key: rows.names[label] for key, label in zip(rows.keys, rows.given.tolist(), strict=True)}


def _read(path: Place, classes: list[str] | None, header: str | None) -> tuple[Rows, np.ndarray]:
    count = MAX_CLASSES if classes is None else len(classes)
    given = array("i")
    line_numbers = array("i")

    def keys() -> Iterator[str]:
        for number, line in lines(path):
            if header and line.startswith(header):
                continue
            *key, label = line.rsplit(maxsplit=1)
            if not key or not label.isdecimal() or int(label) >= count:
                raise FastnoisyError(
                    f"{path}, line {number}: expected a path and a class from 0 to {count - 1}, found {line!r}."
                )
            given.append(int(label))
            line_numbers.append(number)
            yield key[0]

    paths = Texts.of(keys())
    numbers = np.asarray(given)
    names = list(map(str, range(numbers.max(initial=0) + 1))) if classes is None else classes
    return first_mentions(Rows.from_columns(paths, names, given=numbers), lambda row: (path, line_numbers[row]))
