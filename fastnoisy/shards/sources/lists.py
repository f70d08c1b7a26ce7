"""The one reader of the layouts that are text lists of `path` or `path number`."""

from collections.abc import Iterator

from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import MAX_CLASSES
from fastnoisy.shards.sources.listing import Row, first_mentions
from fastnoisy.storage.table_reading import open_text
from fastnoisy.storage.urls import Place


def lines(path: Place) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    if not path.is_file():
        raise FastnoisyError(f"The source has a known layout, but lacks {path}.")
    with open_text(path) as file:
        yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())


def class_names(path: Place) -> list[str]:
    names = [line for _, line in lines(path)]
    if len(set(names)) < len(names):
        raise FastnoisyError(f"{path} names a class twice. Give each class its own name.")
    return names


def labels(path: Place, classes: list[str] | None, *, header: str | None = None) -> dict[str, str]:
    """Return each path's class name. Without `classes`, the number is the name."""
    count = MAX_CLASSES if classes is None else len(classes)

    def numbered() -> Iterator[tuple[int, Row]]:
        for number, line in lines(path):
            if header and line.startswith(header):
                continue
            *key, label = line.rsplit(maxsplit=1)
            if not key or not label.isdecimal() or int(label) >= count:
                raise FastnoisyError(
                    f"{path}, line {number}: expected a path and a class from 0 to {count - 1}, found {line!r}."
                )
            yield number, Row(key[0], "train", str(int(label)) if classes is None else classes[int(label)])

    rows = dict(numbered())
    return {rows[line].key: rows[line].given or "" for line in first_mentions(rows.items(), lambda line: (path, line))}
