"""Label tables: one that is named as the source, or those that a folder has."""

import bisect
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import SPLITS, TRAIN
from fastnoisy.shards.sources.archive_folders import open_folder
from fastnoisy.shards.sources.listing import Columns, Draft, Listing, keys_of
from fastnoisy.shards.sources.markers import without_markers
from fastnoisy.shards.sources.names import ARCHIVE_ENDINGS, has_image_extension, split_folders, split_in
from fastnoisy.shards.sources.origins import NOWHERE, Files
from fastnoisy.shards.sources.rows import Rows, first_mentions
from fastnoisy.shards.sources.table_labels import read_labels, read_splits
from fastnoisy.shards.sources.table_paths import UNSTATED, locate_images
from fastnoisy.shards.sources.unsupported import DOWNLOAD_FIRST
from fastnoisy.shards.sources.walking import images_near, search_images, unnamed
from fastnoisy.storage import spilling
from fastnoisy.storage.table_reading import read_table
from fastnoisy.storage.text_table import NoKeyColumnError, TextTable, column_name
from fastnoisy.storage.texts import Texts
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
    keys: Texts
    splits: np.ndarray
    """What a column, or else the file's name, says."""
    has_split_column: bool
    is_found: bool = True
    """Whether any of its images is."""
    places: np.ndarray | int = NOWHERE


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
    del part  # the table, whose columns may take room in TMPDIR
    keys = draft.named_keys()
    if isinstance(root, Path):
        inside = f"{root.absolute()}/"
        keys = keys.map(lambda key: key.removeprefix(inside), changes="^/")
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


def searcher(root: Place, base: str) -> Callable[[], Texts]:
    """Return a function that lists the images below `base`, for the tables that need a search."""

    @cache
    def images() -> Texts:
        found = search_images(root / base if base else root, lambda folder: folder.count("/") < _SEARCH_DEPTH)
        return Texts.of(posixpath.join(base, path) for path in found).sorted()

    return images


def open_part(source: Place, columns: Columns, root: Place, base: str, images: Callable[[], Texts]) -> Part:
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
    table.check(name)
    if table.columns[name].null_count:
        table = _without_blank_rows(source, table, name)
    cells = Texts(table.columns.pop(name))
    folder = source.parent.resolve().name
    splits, has_split_column = stated_splits(
        source, table, split_in(source.name) or split_folders([folder]).get(folder)
    )
    keys = locate_images(root, base, cells, splits, images)
    return Part(source, table, keys_of(cells) if keys is None else keys, splits, has_split_column, keys is not None)


def _without_blank_rows(source: Place, table: TextTable, paths: str) -> TextTable:
    has_path = table.columns[paths].is_valid().to_numpy()
    filled = np.zeros(len(has_path), bool)
    for column in table.columns.values():
        filled |= column.is_valid().to_numpy()
    if len(lines := table.lines[filled & ~has_path]):
        raise FastnoisyError(f"{source}, line {lines[0]} has no path. Fill it in, or delete the row.")
    kept = spilling.take(pa.table(table.columns), np.flatnonzero(has_path))
    return replace(table, lines=table.lines[has_path], columns={name: kept[name] for name in table.columns})


def stated_splits(source: Place, table: TextTable, by_name: str | None) -> tuple[np.ndarray, bool]:
    """Return each row's split, and whether a column gave it."""
    splits = read_splits(table, lambda row: f"{source}, line {table.lines[row]}")
    if splits is None:
        return np.full(len(table.lines), SPLITS.index(by_name) if by_name else UNSTATED, np.int8), False
    return splits, True


def _path_remedy(start: str) -> str:
    """`start` is the first line of a table in which no path column was found."""
    cells = re.split(r"""[\s,;|"']+""", start.casefold())
    if any(cell.endswith("url") or cell.startswith(("http://", "https://")) for cell in cells):
        return f"It seems to list web addresses. {DOWNLOAD_FIRST}"
    if any(map(has_image_extension, cells)):
        return "It seems to have no header. Put the line path,label at its top, with commas between its cells."
    return "Name the column of paths or ids with --path-column." if start else "It is empty."


def combine(source: Place, root: Place, parts: Iterable[Part], columns: Columns) -> Draft:
    """Read the labels of one or several tables as one, since a table for test may have no label column."""
    table, rows, files, ends = _concatenate(parts)

    def position(row: int) -> tuple[Place, int]:
        return files[bisect.bisect(ends, row)], int(table.lines[row])

    is_one_hot = not columns.given and all(file.name == ROBOFLOW_TABLE for file in files)
    labels = read_labels(
        source, table, columns, lambda row: "{}, line {}".format(*position(row)), is_one_hot=is_one_hot
    )
    rows = replace(rows, names=labels.names).with_columns(**labels.columns)
    labels.columns.clear()
    rows = rows.with_columns(split=_splits(rows))

    faults = dict.fromkeys(labels.several, "it has several labels")
    faults |= dict.fromkeys(_rows_of_no_image(root, rows), "the file is missing")
    rejected = list(zip(rows.keys.take(np.array(list(faults), np.int64)), faults.values(), strict=True))
    rows, kept = first_mentions(rows, position, ignored=list(faults))
    others = {
        table.spellings[name]: cells
        for name, cells in table.columns.items()
        if name not in labels.used and name != "unnamed:_0" and cells.null_count < len(cells)
    }
    names = [str(file).removeprefix(f"{source}/") if len(files) > 1 else file.name for file in files]
    shown = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
    return Draft(
        rows=rows if labels.classes else without_markers(rows, columns.earlier_classes),
        layout=f"the table{'s' * (len(files) > 1)} {shown}, with {labels.phrase}",
        classes=labels.classes,
        rejected=rejected,
        extras=spilling.take(pa.table(others), kept) if others else None,
        mentions=kept,
    )


def _concatenate(parts: Iterable[Part]) -> tuple[TextTable, Rows, list[Place], list[int]]:
    """Return the parts as one table and its unlabelled rows, with each part's file and the row at which it ends."""
    whole = TextTable(np.empty(0, np.int32))
    spill = spilling.Spill()
    files = []
    lines = []

    def enter(part: Part) -> Rows:
        table = part.table
        files.append(part.source)
        lines.append(table.lines)
        whole.spellings = table.spellings | whole.spellings
        whole.faults |= table.faults
        for name, classes in table.class_lists.items():
            whole.class_lists[name] = list(dict.fromkeys([*whole.class_lists.get(name, []), *classes]))
        spill.add(pa.table(table.columns | {"": spilling.nulls(len(table.lines), pa.null())}))  # which counts the rows
        return Rows.from_columns(part.keys, [], split=part.splits, place=part.places)

    rows = Rows.joined(map(enter, parts))
    cells = spill.finish()
    whole.columns = {name: cells[name] for name in cells.column_names if name}
    whole.lines = np.concatenate(lines)
    return whole, rows, files, list(itertools.accumulate(map(len, lines)))


def _splits(rows: Rows) -> np.ndarray:
    """Where neither a column nor a table's name gives a row's split, the folder of its image may."""
    is_unstated = rows.split == UNSTATED
    if not is_unstated.any():
        return rows.split
    folders, homes = rows.keys.filter(is_unstated).folders
    classes = {label.casefold() for label in rows.names_in("given")}
    named = split_folders({name for folder in folders for name in folder.split("/")})
    by_folder = np.empty(len(folders), np.int8)
    for number, folder in enumerate(folders):
        names = [] if folder.startswith(("/", "..")) else folder.split("/")
        if names and names[-1].casefold() in classes:  # a class may be called "test"
            names.pop()
        by_folder[number] = SPLITS.index(next((named[name] for name in names if name in named), "train"))
    splits = rows.split.copy()
    splits[is_unstated] = by_folder[homes]
    return splits


def train_if_alone(draft: Draft, parts: list[Part], columns: Columns) -> None:
    """A lone my_test.csv is all the data that there is. Only an append takes such a name at its word."""
    is_stated = any(part.has_split_column for part in parts)
    if draft.rows.splits() in ({"val"}, {"test"}) and not is_stated and not columns.earlier_classes:
        draft.rows = draft.rows.with_columns(split=TRAIN)


def _rows_of_no_image(root: Place, rows: Rows) -> list[int]:
    """Return the rows, such as a total at the foot, that name no file. Their labels must not become classes."""
    is_file = rows.place == NOWHERE
    if not is_file.any():
        return []
    odd = np.flatnonzero(is_file & ~rows.keys.test_endings(has_image_extension))
    if 2 * len(odd) > len(rows):
        return []
    exist = [concurrently(Files(root).has, keys) for keys in spilling.in_blocks(rows.keys.take(odd))]
    return odd[~np.concatenate(exist).astype(bool)].tolist()
