"""Label tables: one that is named as the source, or those that a folder has."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.sources.archive_folders import open_folder
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, Row, first_mentions, key_of
from fastnoisy.shards.sources.markers import without_markers
from fastnoisy.shards.sources.names import ARCHIVE_ENDINGS, IMAGE_EXTENSIONS, extension_of, split_folders, split_in
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.table_labels import read_labels, read_splits
from fastnoisy.shards.sources.table_paths import locate_images
from fastnoisy.shards.sources.unsupported import DOWNLOAD_FIRST
from fastnoisy.shards.sources.walking import images_near, search_images, unnamed
from fastnoisy.storage.table_reading import read_table
from fastnoisy.storage.text_table import TEXT, NoKeyColumnError, TextTable, column_name
from fastnoisy.storage.urls import Place, concurrently, locate

PATH_COLUMNS = (
    *("path", "filepath", "file_path", "image_path", "img_path", "filepaths"),
    *("file_name", "filename", "image", "file", "img", "image_name", "image_file", "image_filename"),
    *("image_id", "imageid", "id_code", "id"),
)
"""The first that a table has is taken: whole paths, then names, then ids."""
ROBOFLOW_TABLE = "_classes.csv"
_LABEL_FOLDERS = ("annotations", "labels", "meta", "metadata", "splits", "lists")
"""A table in one of these has its images in a folder beside it."""
_SEARCH_DEPTH = 6
"""Folders below a table, in which images are looked for. It may lie at the top of a disk."""


class Part(NamedTuple):
    """One file's rows. The table has only the columns that are left for labels."""

    source: Place
    table: TextTable
    keys: list[str]
    splits: Sequence[str | None]
    """What a column, or else the file's name, says."""
    has_split_column: bool
    is_found: bool = True
    """Whether any of its images is."""
    places: Sequence[int] | None = None


def read(source: Place, columns: Columns) -> Listing:
    root, base = image_root(source.parent, columns)
    part = open_part(source, columns, root, base, searcher(root, base))
    folder = source.parent.resolve()
    if not part.is_found and not columns.image_root and folder.name.casefold() in _LABEL_FOLDERS:
        beside = open_part(source, columns, folder.parent, folder.name, searcher(folder.parent, ""))
        if beside.is_found:
            root, part = folder.parent, beside
    if not part.is_found:
        if part.keys[0].startswith(("http:/", "https:/")):
            raise FastnoisyError(f"{source} lists web addresses. {DOWNLOAD_FIRST}")
        say(
            f"No image of {source}, such as {part.keys[0]!r}, is found in {root}. Name their folder or archive with "
            "--image-root, and their column with --path-column."
        )
    draft = combine(source, root, [part], columns)
    train_if_alone(draft, [part], columns)
    keys = [row.key for row in draft.rows] + [key for key, _ in draft.rejected]
    inside = f"{Path(root).absolute()}/" if isinstance(root, Path) else ""
    keys = [key.removeprefix(inside) for key in keys]
    return draft.build(Files(root), unnamed(images_near(root, keys), keys))


def image_root(folder: Place, columns: Columns) -> tuple[Place, str]:
    """Return the folder that keys start from, and the folder in it that a table's paths start from.

    Below the table's own folder, keys are the same whether --image-root is given or the images are found.
    """
    if not columns.image_root:
        return folder, ""
    for place in (locate(columns.image_root), folder / columns.image_root):
        if place.is_dir():
            inner = posixpath.relpath(str(place), str(folder)) if type(place) is type(folder) else ".."
            return (place, "") if inner.partition("/")[0] in (".", "..") else (folder, inner)
        if place.name.casefold().endswith(ARCHIVE_ENDINGS) and place.is_file():
            return open_folder(place), ""
    raise FastnoisyError(f"--image-root {columns.image_root} is no folder or archive, here or in {folder}.")


def searcher(root: Place, base: str) -> Callable[[], list[str]]:
    """Return a function that lists the images below `base`, for the tables that need a search."""

    @cache
    def images() -> list[str]:
        found = search_images(root / base if base else root, lambda folder: folder.count("/") < _SEARCH_DEPTH)
        return sorted(posixpath.join(base, path) for path in found)

    return images


def open_part(source: Place, columns: Columns, root: Place, base: str, images: Callable[[], list[str]]) -> Part:
    """Read a table, and find its images below `root`."""
    labels = {column_name(name) for name in columns.labels if name}
    names = [column_name(columns.path)] if columns.path else [name for name in PATH_COLUMNS if name not in labels]
    try:
        table = read_table(source, names)
    except NoKeyColumnError as error:
        raise NoKeyColumnError(f"{error} {_path_remedy(error.start)}") from None
    if {"annotations", "data"} <= table.faults.keys():
        raise FastnoisyError(f"{source} is Label Studio's full export. Export the project as CSV or JSON-MIN.")
    name = next(name for name in names if name in table.columns)
    cells = table.column(name).to_pylist()
    del table.columns[name]
    if "" in cells:
        filled = np.zeros(len(cells), bool)
        for column in table.columns.values():
            filled |= column.is_valid().to_numpy()
        has_path = np.array([bool(cell) for cell in cells])
        if len(lines := table.lines[filled & ~has_path]):
            raise FastnoisyError(f"{source}, line {lines[0]} has no path. Fill it in, or delete the row.")
        kept = {name: column.filter(has_path) for name, column in table.columns.items()}
        table = replace(table, lines=table.lines[has_path], columns=kept)
        cells = list(filter(None, cells))
    folder = source.parent.resolve().name
    splits, has_split_column = stated_splits(
        source, table, split_in(source.name) or split_folders([folder]).get(folder)
    )
    keys = locate_images(root, base, cells, splits, images)
    return Part(
        source, table, list(map(key_of, cells)) if keys is None else keys, splits, has_split_column, keys is not None
    )


def stated_splits(source: Place, table: TextTable, by_name: str | None) -> tuple[Sequence[str | None], bool]:
    """Return each row's split, and whether a column gave it."""
    splits = read_splits(table, lambda row: f"{source}, line {table.lines[row]}")
    return ([by_name] * len(table.lines), False) if splits is None else (splits, True)


def _path_remedy(start: str) -> str:
    """`start` is the first line of a table in which no path column was found."""
    cells = re.split(r"""[\s,;|"']+""", start.casefold())
    if any(cell.endswith("url") or cell.startswith(("http://", "https://")) for cell in cells):
        return f"It seems to list web addresses. {DOWNLOAD_FIRST}"
    if any(extension_of(cell) in IMAGE_EXTENSIONS for cell in cells):
        return "It seems to have no header. Put the line path,label at its top, with commas between its cells."
    return "Name the column of paths or ids with --path-column." if start else "It is empty."


def combine(source: Place, root: Place, parts: list[Part], columns: Columns) -> Draft:
    """Read the labels of one or several tables as one, since a table for test may have no label column."""
    table = _concatenate([part.table for part in parts])
    owners = np.repeat(np.arange(len(parts)), [len(part.keys) for part in parts])

    def position(row: int) -> tuple[Place, int]:
        return parts[owners[row]].source, int(table.lines[row])

    is_one_hot = not columns.given and all(part.source.name == ROBOFLOW_TABLE for part in parts)
    labels = read_labels(
        source, table, columns, lambda row: "{}, line {}".format(*position(row)), is_one_hot=is_one_hot
    )
    keys = [key for part in parts for key in part.keys]
    places = [place for part in parts for place in part.places or [NOWHERE] * len(part.keys)]
    splits = _splits(parts, keys, labels.given)
    rows = list(map(Row, keys, splits, labels.given, labels.verified, labels.oracle, places))

    faults = dict.fromkeys(labels.several, "it has several labels")
    faults |= dict.fromkeys(_rows_of_no_image(root, rows), "the file is missing")
    kept = first_mentions(((number, row) for number, row in enumerate(rows) if number not in faults), position)
    rows = [rows[number] for number in kept]
    others = {
        table.spellings[name]: cells
        for name, cells in table.columns.items()
        if name not in labels.used and name != "unnamed:_0" and cells.null_count < len(cells)
    }
    names = [str(part.source).removeprefix(f"{source}/") if len(parts) > 1 else part.source.name for part in parts]
    shown = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
    return Draft(
        rows=rows if labels.classes else without_markers(rows, columns.earlier_classes),
        layout=f"the table{'s' * (len(parts) > 1)} {shown}, with {labels.phrase}",
        classes=labels.classes,
        rejected=[(keys[number], fault) for number, fault in faults.items()],
        extras=pa.table(others).take(np.array(kept, np.int64)) if others else None,
    )


def _concatenate(tables: list[TextTable]) -> TextTable:
    whole = TextTable(np.concatenate([table.lines for table in tables]))
    for table in tables:
        whole.spellings = table.spellings | whole.spellings
        whole.faults |= table.faults
        for name, classes in table.class_lists.items():
            whole.class_lists[name] = list(dict.fromkeys([*whole.class_lists.get(name, []), *classes]))
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        pieces = [t.columns[name].chunks if name in t.columns else [pa.nulls(len(t.lines), TEXT)] for t in tables]
        whole.columns[name] = pa.chunked_array([chunk for piece in pieces for chunk in piece], TEXT)
    return whole


def _splits(parts: list[Part], keys: list[str], labels: list[str | None]) -> list[str]:
    """Where neither a column nor a table's name gives a row's split, the folder of its image may."""
    stated = [split for part in parts for split in part.splits]
    folders = {key.rpartition("/")[0] for key, split in zip(keys, stated, strict=True) if split is None}
    classes = {label.casefold() for label in set(labels) if label}
    named = split_folders({name for folder in folders for name in folder.split("/")})
    by_folder = {}
    for folder in folders:
        names = [] if folder.startswith(("/", "..")) else folder.split("/")
        if names and names[-1].casefold() in classes:  # a class may be called "test"
            names.pop()
        by_folder[folder] = next((named[name] for name in names if name in named), "train")
    return [split or by_folder[key.rpartition("/")[0]] for split, key in zip(stated, keys, strict=True)]


def train_if_alone(draft: Draft, parts: list[Part], columns: Columns) -> None:
    """A lone my_test.csv is all the data that there is. Only an append takes such a name at its word."""
    splits = {row.split for row in draft.rows}
    is_stated = any(part.has_split_column for part in parts)
    if splits in ({"val"}, {"test"}) and not is_stated and not columns.earlier_classes:
        draft.rows = [row._replace(split="train") for row in draft.rows]


def _rows_of_no_image(root: Place, rows: list[Row]) -> list[int]:
    """Return the rows, such as a total at the foot, that name no file. Their labels must not become classes."""
    odd = [n for n, row in enumerate(rows) if row.place == NOWHERE and extension_of(row.key) not in IMAGE_EXTENSIONS]
    if 2 * len(odd) > len(rows):
        return []
    exist = concurrently(Files(root).has, [rows[number].key for number in odd])
    return [number for number, exists in zip(odd, exist, strict=True) if not exists]
